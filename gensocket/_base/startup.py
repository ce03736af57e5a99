"""What a command needs before its `main` runs: a quiet Ctrl-C, and a parser that Hydra can build.

While it imports, Ctrl-C as an exception would print a traceback, or be swallowed by a library.
"""

import argparse
import signal
import sys
from typing import Any

_COMMANDS = {f"gensocket{name}" for name in ("", ".train", ".tune", ".status", ".doctor")}


def command() -> str | None:
    """The module that `python -m` is about to run."""
    # Python imports the package of `-m package.module` with "-m" in the place of the script.
    return sys.orig_argv[-len(sys.argv)].removeprefix("-m") if sys.argv[:1] == ["-m"] else None


_exits = command() in _COMMANDS and signal.getsignal(signal.SIGINT) is signal.default_int_handler
if _exits:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish() -> None:
    """From here on, Ctrl-C raises `KeyboardInterrupt` as usual."""
    if _exits:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _check_help(parser: Any, action: argparse.Action) -> None:
    """Python 3.14 checks each help text, and dies of the object that Hydra 1.3 gives for one.

    Users' Hydra apps get that release through our requirements, so this is not for ours alone.
    """
    if isinstance(action.help, str):
        _checks_help(parser, action)


_checks_help: Any = getattr(argparse.ArgumentParser, "_check_help", None)
if _checks_help is not None:
    argparse.ArgumentParser._check_help = _check_help  # type: ignore[attr-defined]
