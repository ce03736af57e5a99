/* A stand-in for libcuda.so.1 whose "GPU memory" is a memfd.
 *
 * It refuses what the driver refuses: a call with no current context, an unrounded size, an
 * export that was not asked for at creation, and use before access is set (as a segfault).
 * It aborts if host memory was unmapped while it was registered.
 * FAKE_CUDA_FULL leaves no memory for a context, and FAKE_CUDA_CACHED none for a block.
 * FAKE_CUDA_MAJOR is the GPUs' major version, by default 8.
 * FAKE_CUDA_REFUSE names the functions that report CUDA_ERROR_NOT_SUPPORTED.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, FULL, NOT_INITIALIZED, NO_CONTEXT = 201, NOT_FOUND = 500, REFUSED = 801 };
enum { ALREADY_REGISTERED = 712, NOT_REGISTERED };
enum { UNIT = 2 << 20, DEVICES = 2, MAX_PINS = 256 };

typedef struct { int type, id; } Location;
typedef struct { int type, handle_types; Location location; } Properties;
typedef struct { Location location; int flags; } Access;
typedef struct { int fd, exportable; } Allocation;

static int initialized;
static __thread int depth;
static struct { char *at; size_t size; } pins[MAX_PINS];
int fake_mappings, fake_handles, fake_pins, fake_contexts;

#define CHECK(condition) if (!(condition)) return INVALID_VALUE
#define ENTER \
    if (!initialized) return NOT_INITIALIZED; \
    if (getenv("FAKE_CUDA_REFUSE") && strstr(getenv("FAKE_CUDA_REFUSE"), __func__)) return REFUSED
#define IN_CONTEXT ENTER; if (!depth) return NO_CONTEXT

static int on_device(Location at) { return at.type == 1 && at.id >= 0 && at.id < DEVICES; }

static int new_handle(Allocation **handle, int fd, int exportable) {
    CHECK(fd >= 0);
    *handle = malloc(sizeof **handle);
    **handle = (Allocation){fd, exportable};
    fake_handles++;
    return OK;
}

int cuInit(unsigned flags) { initialized = 1; ENTER; return flags ? INVALID_VALUE : OK; }
int cuDeviceGetCount(int *count) { ENTER; *count = DEVICES; return OK; }
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuDeviceGet(int *device, int index) { ENTER; CHECK(index < DEVICES); *device = index; return OK; }
int cuCtxPushCurrent(void *context) { ENTER; CHECK(context); depth++; return OK; }
int cuCtxPopCurrent(void **context) { IN_CONTEXT; depth--; *context = &initialized; return OK; }
int cuCtxSynchronize(void) { abort(); } /* It would break a capture on any thread. */

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER;
    *value = attribute == 102 || attribute == 103;
    if (attribute == 75) *value = getenv("FAKE_CUDA_MAJOR") ? atoi(getenv("FAKE_CUDA_MAJOR")) : 8;
    return OK;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    ENTER;
    if (getenv("FAKE_CUDA_FULL")) return FULL;
    *context = &initialized;
    fake_contexts++;
    return OK;
}

int fake_is_pinned(char *at) {
    for (int i = 0; i < MAX_PINS; i++)
        if (pins[i].at && pins[i].at <= at && at < pins[i].at + pins[i].size) return 1;
    return 0;
}

int cuMemHostRegister(char *at, size_t size, unsigned flags) {
    IN_CONTEXT;
    CHECK(size && flags == 1 && !msync(at, size, MS_ASYNC));
    if (fake_is_pinned(at)) return ALREADY_REGISTERED;
    for (int i = 0; i < MAX_PINS; i++) {
        if (__sync_bool_compare_and_swap(&pins[i].at, NULL, at)) {
            pins[i].size = size;
            __sync_fetch_and_add(&fake_pins, 1);
            return OK;
        }
    }
    return INVALID_VALUE;
}

int cuMemHostUnregister(char *at) {
    IN_CONTEXT;
    for (int i = 0; i < MAX_PINS; i++) {
        if (pins[i].at == at) {
            if (msync(at, pins[i].size, MS_ASYNC)) abort();
            pins[i].size = 0;
            pins[i].at = NULL;
            __sync_fetch_and_sub(&fake_pins, 1);
            return OK;
        }
    }
    return NOT_REGISTERED;
}

int cuMemGetAllocationGranularity(size_t *unit, Properties *wanted, int option) {
    IN_CONTEXT;
    CHECK(on_device(wanted->location));
    *unit = UNIT;
    return OK;
}

int cuMemCreate(Allocation **handle, size_t size, Properties *wanted, uint64_t flags) {
    IN_CONTEXT;
    CHECK(size && size % UNIT == 0 && wanted->type == 1 && on_device(wanted->location) && !flags);
    if (getenv("FAKE_CUDA_CACHED")) return FULL;
    int fd = memfd_create("fake-gpu", MFD_CLOEXEC);
    CHECK(ftruncate(fd, size) == 0);
    return new_handle(handle, fd, wanted->handle_types == 1);
}

int cuMemExportToShareableHandle(int *fd, Allocation *handle, int type, uint64_t flags) {
    IN_CONTEXT;
    CHECK(type == 1 && handle->exportable && !flags);
    *fd = dup(handle->fd);
    return OK;
}

int cuMemImportFromShareableHandle(Allocation **handle, void *fd, int type) {
    IN_CONTEXT;
    CHECK(type == 1);
    return new_handle(handle, dup((int)(intptr_t)fd), 0);
}

int cuMemRelease(Allocation *handle) {
    IN_CONTEXT;
    close(handle->fd);
    free(handle);
    fake_handles--;
    return OK;
}

int cuMemAddressReserve(void **at, size_t size, size_t alignment, void *hint, uint64_t flags) {
    IN_CONTEXT;
    CHECK(size && size % UNIT == 0 && !flags);
    *at = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fake_mappings++;
    return OK;
}

int cuMemMap(void *at, size_t size, size_t offset, Allocation *handle, uint64_t flags) {
    IN_CONTEXT;
    struct stat file;
    CHECK(!fstat(handle->fd, &file) && size == (size_t)file.st_size && !offset && !flags);
    CHECK(mmap(at, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle->fd, 0) == at);
    return OK;
}

int cuMemSetAccess(void *at, size_t size, Access *access, size_t count) {
    IN_CONTEXT;
    CHECK(count == 1 && on_device(access->location) && access->flags == 3);
    return mprotect(at, size, PROT_READ | PROT_WRITE) ? INVALID_VALUE : OK;
}

int cuMemUnmap(void *at, size_t size) {
    IN_CONTEXT;
    CHECK(mmap(at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == at);
    return OK;
}

int cuMemAddressFree(void *at, size_t size) {
    IN_CONTEXT;
    fake_mappings--;
    return munmap(at, size) ? INVALID_VALUE : OK;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (found) *found = *function ? 0 : 1;
    return *function ? OK : NOT_FOUND;
}
