"""`python -m gensocket.run train.py ARGS`: run a script with each of its DataLoaders shared.

This process becomes a plain `python train.py ARGS`, so its output, exit status and signals are the
script's, and torch is imported when the script says. `_share/site` does the rest, there and in
each Python that the script starts.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

__all__: list[str] = []


def _main() -> NoReturn:
    parser = argparse.ArgumentParser(
        "python -m gensocket.run",
        usage="%(prog)s [--seed N] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script with each of its DataLoaders shared.",
        allow_abbrev=False,
    )
    parser.add_argument("--seed", type=int, metavar="N", help="as in share(loader, seed=N)")
    parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    arguments = parser.parse_args()
    if not arguments.script:
        parser.error("name a script, or a module after -m.")
    paths = [Path(__file__).parent / "_share" / "site", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.environ["GENSOCKET_RUN_SEED"] = "" if arguments.seed is None else str(arguments.seed)
    flags = sys.orig_argv[1 : -len(sys.argv)]
    flags = flags[:-1] if flags[-1:] == ["-m"] else flags
    os.execv(sys.executable, [sys.executable, *flags, *["-m"] * arguments.m, *arguments.script])


if __name__ == "__main__":
    _main()
