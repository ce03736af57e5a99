"""A stream's status in words, and the serving terminal: log lines over a live rate."""

import contextlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

from gensocket._base.checks import one_line, printable

_CLEAR_LINE = "\r\x1b[2K"
_REFRESH = 0.25
_PLAIN_INTERVAL = 10.0


class Terminal(logging.Handler):
    """Anywhere but on a terminal, the rate is a plain line now and then."""

    def __init__(self, output: TextIO) -> None:
        super().__init__()
        self._output = output
        self._is_live = output.isatty() and os.environ.get("TERM") != "dumb"
        self._line = ""
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> "Terminal":
        ours = logging.getLogger("gensocket")
        ours.setLevel(logging.INFO)
        logging.getLogger().addHandler(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        if self._thread is not None:
            self._thread.join()
        logging.getLogger().removeHandler(self)
        self._line = ""
        self._write("")

    def follow(self, status: Callable[[], dict[str, Any]]) -> None:
        name = status()["name"]
        self._write(
            f"Stream {name!r} is starting; Ctrl-C stops it. In each trainer:\n\n"
            f"    import gensocket\n    loader = gensocket.Consumer({name!r})\n\n"
        )
        self._thread = threading.Thread(target=self._refresh, args=(status,), daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # Indented, no later line can pass for a record of its own.
        text = printable(self.format(record)).replace("\n", "\n    ")
        self._write(f"{time.strftime('%H:%M:%S')} {level}{text}\n")

    def _refresh(self, status: Callable[[], dict[str, Any]]) -> None:
        announced, printed, made = False, time.monotonic(), 0
        while not self._done.wait(_REFRESH if announced else _REFRESH / 5):
            now = status()
            if now["device"] and not announced:
                announced = True
                size = f"{now['size']:,} samples an epoch" if now["size"] else "no set size"
                self._write(
                    f"Serving {now['name']!r}: device {now['device']}, transport "
                    f"{now['transport']}, batches of {now['batch_size']}, {size}.\n"
                )
            if self._is_live:
                self._line = headline(now)[: shutil.get_terminal_size().columns - 1]
                self._write("")
            elif now["samples_made"] != made and time.monotonic() - printed >= _PLAIN_INTERVAL:
                printed, made = time.monotonic(), now["samples_made"]
                self._write(f"{time.strftime('%H:%M:%S')} {headline(now)}\n")

    def _write(self, text: str) -> None:
        # A closed pipe or terminal is no reason to end the trainers' runs.
        with self.lock or contextlib.nullcontext(), contextlib.suppress(OSError):
            self._output.write(f"{_CLEAR_LINE}{text}{self._line}" if self._is_live else text)
            self._output.flush()


def headline(status: dict[str, Any]) -> str:
    count = len(status["trainers"])
    parts = [
        f"{status['samples_per_second']:,.1f} samples/s",
        f"{status['samples_made']:,} made",
        f"{count} trainer{'s' * (count != 1)}",
        verdict(status),
    ]
    if status["samples_skipped"]:
        parts.insert(2, f"{status['samples_skipped']} skipped")
    return one_line(" | ".join(parts))


def verdict(status: dict[str, Any]) -> str:
    if status["bottleneck"] is None:
        return status["state"]
    slowest = "the producer" if status["bottleneck"] == "producer" else status["bottleneck"]
    return f"bottleneck: {slowest}"


def table(rows: list[list[Any]], indent: str = "") -> str:
    """`rows` in aligned columns, with a dash for `None`."""
    rows = [[one_line("-" if cell is None else cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(indent + line for line in lines)
