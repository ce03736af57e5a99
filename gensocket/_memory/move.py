"""Copying bytes on the host, on one thread. Torch's threads would spin on cores that trainers need.

An ordinary store first reads the line that it overwrites, which is wasted on a batch too large for
the cache. Streaming stores do not. The C library keeps them for copies larger than any batch on
many servers, and neither torch nor NumPy has them, so `_LOOP` is one. It is kept assembled so that
installing needs no compiler, and the tests check each line against an assembler.
"""

import ctypes
import functools
import mmap
import platform
from collections.abc import Callable

import torch

from gensocket._memory.recycle import LARGE

STREAMED = 2**22
"""From this many bytes on, a copy would not stay in the cache for its reader anyway."""
_LINE, _PAGE, _PARTS = 64, 4096, 4
# Copies four adjacent parts of rdx bytes from rsi to rdi, a line of each in turn.
_LOOP = (
    ("f30f1efa", "endbr64"),
    ("4889d1", "mov rcx, rdx"),
    ("31c0", "line: xor eax, eax"),
    ("41b804000000", "mov r8d, 4"),
    ("c5fe6f0406", "part: vmovdqu ymm0, [rsi + rax]"),
    ("c5fe6f4c0620", "vmovdqu ymm1, [rsi + rax + 32]"),
    ("c5fde70407", "vmovntdq [rdi + rax], ymm0"),
    ("c5fde74c0720", "vmovntdq [rdi + rax + 32], ymm1"),
    ("4801d0", "add rax, rdx"),
    ("41ffc8", "dec r8d"),
    ("75e2", "jnz part"),
    ("4883c640", "add rsi, 64"),
    ("4883c740", "add rdi, 64"),
    ("4883e940", "sub rcx, 64"),
    ("75cc", "jnz line"),
    ("0faef8", "sfence"),  # Other cores see all of the bytes before they hear of the batch.
    ("c5f877", "vzeroupper"),
    ("c3", "ret"),
)

_ARGUMENTS = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_memmove_with_gil = ctypes.PYFUNCTYPE(None, *_ARGUMENTS)(("memmove", ctypes.PyDLL(None)))
_protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


def move_bytes(target: int, source: int | bytes, size: int) -> None:
    """Copy between two addresses whose ranges do not overlap."""
    if size < LARGE:  # Letting go of the GIL would cost more than the copy.
        _memmove_with_gil(target, source, size)
    elif size < STREAMED or isinstance(source, bytes) or (loop := _streaming_loop()) is None:
        ctypes.memmove(target, source, size)
    else:
        head = -target % _LINE
        # Parts that start at the same place in a page can run ten times slower.
        part = (size - head) // (_PARTS * _PAGE) * _PAGE - _PAGE // _PARTS
        done = head + _PARTS * part
        _memmove_with_gil(target, source, head)
        loop(target + head, source + head, part)
        _memmove_with_gil(target + done, source + done, size - done)


@functools.cache
def _streaming_loop() -> Callable[[int, int, int], None] | None:
    """`None` on another kind of CPU, or where the system forbids running code from memory."""
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if platform.machine() != "x86_64" or not has_avx:
        return None
    page = mmap.mmap(-1, _PAGE, mmap.MAP_PRIVATE)
    page.write(bytes.fromhex("".join(code for code, _ in _LOOP)))
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    if _protect(address, _PAGE, mmap.PROT_READ | mmap.PROT_EXEC) != 0:
        return None
    loop = ctypes.CFUNCTYPE(None, *_ARGUMENTS)(address)
    vars(loop)["page"] = page  # The code lives as long as the function.
    return loop
