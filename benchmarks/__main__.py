"""Run the CPU benchmarks. Each prints its table, and writes it with a plot.

The GPU check, the soaks and the two-machine check run on their own: see docs/benchmarks.md.
"""

import argparse
import importlib
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import report

_MINUTES = {
    "transport": 4,
    "sharing": 7,
    "own_pace": 2,
    "share": 12,
    "image_folder": 3,
    "diffusion": 3,
    "variations": 1,
    "chat": 10,
    "encode": 2,
    "teacher": 15,
    "on_policy": 15,
    "replay": 4,
    "selection": 1,
    "publish": 2,
    "hardness": 3,
    "sweep": 10,
    "costs": 1,
    "cluster": 2,
}
NAMES = list(_MINUTES)


def _main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)} (default: all)"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="turns for each contender (default: 3)"
    )
    parser.add_argument(
        "--docs", action="store_true", help="write to docs/benchmarks.md, not outputs/benchmarks/"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark named {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more.")
    folder = report.PAGE.parent if arguments.docs else Path("outputs/benchmarks")
    folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or NAMES:
        print(f"## {name} (3 repeats take about {_MINUTES[name]} min on 2 cores)", flush=True)
        rows = importlib.import_module(f"benchmarks.{name}").run(arguments.repeats)
        print(report.table(rows), end="\n\n", flush=True)
        picture = f"plots/{name}.png"
        report.plot(rows, folder / picture)
        text = report.section(name, rows, arguments.repeats, picture)
        if arguments.docs:
            report.PAGE.write_text(report.replace_section(report.PAGE.read_text(), name, text))
        else:
            (folder / f"{name}.md").write_text(text + "\n")


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or servers and libraries would pick a GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Streams of its own, whose names cannot clash with the user's or another run's.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["GENSOCKET_DIR"]:
        try:
            _main()
        except KeyboardInterrupt:
            sys.exit("Stopped.")
