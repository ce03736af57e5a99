"""Naming a shared producer by what it is, and starting its process once."""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from gensocket._base import checks
from gensocket._base.errors import ProducerError, StreamNotFound, UsageError
from gensocket._memory import runtime
from gensocket._memory.devices import gpu_index
from gensocket._share import code_files, hydra_job
from gensocket._wire.address import is_live, stream_dir

log = logging.getLogger("gensocket")
_POLL = 0.02
_LOG_TAIL = 4000
# The fork takes the server out of the job's process tree, which launchers kill as a whole.
_BOOTSTRAP = (
    "import os, sys; os.fork() and os._exit(0); sys.path[:] = sys.argv[2:]; "
    "from gensocket._share.host import main; main()"
)
_THREAD_LIMIT = re.compile(r"\w+_(NUM|MAXIMUM)_THREADS")
_RANK_VARIABLE = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+"
)


class StreamConfig:
    """All that decides a shared stream's data, and so its name."""

    # What is in the pool when the last job stops was made for no one, so the pool is small.
    def __init__(
        self, config: Any, seed: int, device: Any, slots: int = 4, late_join: bool = True
    ) -> None:
        import yaml

        producer = _plain(_resolved(config), "config")
        if not isinstance(producer, dict) or not isinstance(producer.get("_target_"), str):
            raise UsageError(
                "share takes a producer's config, with a _target_ such as my_module.Mine. "
                "Pass cfg.producer, not the whole config or a producer that is already built."
            )
        if device is not None:
            gpu = gpu_index(device)
            device = "cpu" if gpu is None else f"cuda:{gpu}"
        seed = checks.whole("seed", seed, least=None)
        self._cwd = hydra_job.original_cwd()
        late_join = checks.flag("late_join", late_join)
        made_on = device or (None if runtime.any_gpu() else "cpu")
        place = [self._cwd, sys.executable, sys.prefix]
        facts = yaml.safe_dump([producer, seed, made_on, late_join, *place])
        kind = re.sub(r"\W", "", producer["_target_"].rpartition(".")[2], flags=re.ASCII)
        digest = hashlib.blake2b(facts.encode(), digest_size=6).hexdigest()
        self.name = code_files.current_name(f"{kind.lower()[:32] or 'shared'}-{digest}")
        whole = {"producer": producer, "name": self.name, "seed": seed, "device": device}
        whole |= {"slots": slots, "late_join": late_join}
        self._config = yaml.safe_dump(whole, sort_keys=False).encode()
        self._log = stream_dir() / f"{self.name}.log"

    def start(self, deadline: float) -> bool:
        """Start the server, unless it runs or another job is starting it. Says whether it did."""
        with self._log.open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_POLL)
                return False
            if is_live(self.name):
                return False
            lock.truncate(0)
            code_files.list_of(self.name).unlink(missing_ok=True)
            log.info("Starting stream %r. Its output goes to %s", self.name, self._log)
            # Opened again, so that the server does not inherit the lock.
            with self._log.open("ab") as output:
                self._run(output, deadline)
            return True

    def died(self) -> ProducerError:
        text = self._log.read_bytes()[-_LOG_TAIL:].decode(errors="replace").strip()
        return ProducerError(
            f"The producer of stream {self.name!r} died as it started. "
            f"Its output, from {self._log}:\n{checks.printable(text) or '(none)'}"
        )

    def late(self) -> StreamNotFound:
        return StreamNotFound(
            f"The producer of stream {self.name!r} did not start within connect_timeout. Raise "
            f"that, or move slow work from its __init__ to setup. Its output is in {self._log}"
        )

    def _run(self, output: BinaryIO, deadline: float) -> None:
        """Spawn the server, and wait until it has the name."""
        # Only the server holds the pipe's other end, so the pipe ends when the server does.
        ours, theirs = os.pipe()
        with open(ours, "rb") as alive:
            with open(theirs, "wb"), tempfile.TemporaryFile() as config:
                config.write(self._config)
                config.seek(0)
                paths = [os.path.join(self._cwd, path) for path in (*sys.path, "")]
                process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _BOOTSTRAP, self.name, *paths],
                    stdin=config,
                    stdout=output,
                    stderr=output,
                    cwd=self._cwd,
                    env=_environment(),
                    pass_fds=[theirs],
                    start_new_session=True,
                )
            process.wait()
            poll = select.poll()
            poll.register(alive, select.POLLIN)
            while not is_live(self.name):
                if poll.poll(_POLL * 1000) and not is_live(self.name):
                    raise self.died()
                if time.monotonic() > deadline:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    raise self.late()


def _resolved(config: Any) -> Any:
    if type(config).__module__.startswith("omegaconf"):
        from gensocket._cli.hydra_app import resolve

        return resolve(config)
    return config


def _plain(value: Any, key: str) -> Any:
    """`value` as data that another process can be given."""
    value = _resolved(value)
    if isinstance(value, Mapping):
        return {_plain(k, key): _plain(item, f"{key}.{k}") for k, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, f"{key}.{i}") for i, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if key.endswith("._target_") and str(value).startswith("__main__."):
        raise UsageError(
            f"The producer runs in another process, which cannot import {value}. "
            "Name the module by its file, as in my_script.Mine."
        )
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise UsageError(
        f"share takes a producer's config as plain data, but {key} is a {type(value).__name__}. "
        "Describe an object by its _target_, or serve it yourself with gensocket.Server."
    )


def _environment() -> dict[str, str]:
    """This job's, less its rank and its launcher's thread limits: the producer works for all."""
    # A dataset that finds a rank, as WebDataset's do, would give only that rank's samples.
    environment = {k: v for k, v in os.environ.items() if not _RANK_VARIABLE.fullmatch(k)}
    environment["GENSOCKET_DIR"] = str(stream_dir())
    # Threads that spin between operations would take the cores from the trainers.
    environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
    if launcher := hydra_job.launcher_pid() or torchrun:
        with contextlib.suppress(OSError):
            users_own = b"\0" + Path(f"/proc/{launcher}/environ").read_bytes()
            for name in list(environment):
                if _THREAD_LIMIT.fullmatch(name) and f"\0{name}=".encode() not in users_own:
                    del environment[name]
    return environment
