"""Ctrl-C while a command is still importing, before it has anything to clean up.

As an exception it would print a traceback, or be swallowed by a library's own import.
"""

import signal
import sys

_COMMANDS = {f"gensocket{name}" for name in ("", ".train", ".tune", ".status", ".doctor")}


def _is_command() -> bool:
    # Python imports the package of `-m package.module` with "-m" in the place of the script.
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") in _COMMANDS


_exits = _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
if _exits:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish() -> None:
    """From here on, Ctrl-C raises `KeyboardInterrupt` as usual."""
    if _exits:
        signal.signal(signal.SIGINT, signal.default_int_handler)
