"""Set up `.venv` if need be, and run the demo, the tests, the linters, the benchmarks or
the GPU check.

    python3 run.py demo | test | lint | benchmarks | gpu [arguments]

It needs only Python. To use an environment of your own, set GENSOCKET_PYTHON to its interpreter.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
# For each job: the extra that it needs, and its commands. Arguments go to the last command.
JOBS = {
    "demo": ("", [["examples/demo.py"]]),
    "test": ("[test]", [["-m", "pytest", "-n", "2", "--dist", "loadfile"]]),
    "lint": (
        "[test]",
        [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
    ),
    "benchmarks": ("[benchmarks]", [["-m", "benchmarks"]]),
    "gpu": ("[test]", [["-m", "benchmarks.gpu"]]),
}


def succeeds(*command: object) -> bool:
    return subprocess.run(list(map(str, command)), capture_output=True).returncode == 0


def make_venv(python: Path) -> list[str]:
    """Make the environment, and return the command that installs into it."""
    if python.exists() and succeeds(python, "-m", "pip", "--version"):
        return [str(python), "-m", "pip", "install"]
    if succeeds(sys.executable, "-m", "venv", VENV):
        return [str(python), "-m", "pip", "install"]
    # Debian and Ubuntu ship a Python that cannot put pip into an environment.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", VENV], check=True)
    if succeeds(sys.executable, "-m", "pip", "--python", python, "--version"):
        return [sys.executable, "-m", "pip", "--python", str(python), "install"]
    if shutil.which("uv"):
        return ["uv", "pip", "install", "--python", str(python)]
    sys.exit("This Python has no pip. On Debian or Ubuntu, run: sudo apt install python3-venv")


def set_up(extra: str) -> str:
    python = VENV / "bin" / "python"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = VENV / f"installed{extra}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {VENV}. With torch, that takes minutes and some GB.", flush=True)
        if subprocess.run([*make_venv(python), "-q", "-e", f".{extra}"], cwd=ROOT).returncode:
            sys.exit("The installation failed. Fix what pip reports above, and run this again.")
        stamp.write_text(wanted)
    return str(python)


def main() -> int:
    if sys.platform != "linux" or not (3, 10) <= sys.version_info[:2] <= (3, 14):
        sys.exit("gensocket needs Linux (WSL 2 will do) and Python 3.10 to 3.14.")
    if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
        sys.exit(__doc__)
    extra, commands = JOBS[sys.argv[1]]
    python = os.environ.get("GENSOCKET_PYTHON") or set_up(extra)
    os.chdir(ROOT)
    for command in commands[:-1]:
        if code := subprocess.run([python, *command]).returncode:
            return code
    os.execvp(python, [python, *commands[-1], *sys.argv[2:]])


if __name__ == "__main__":
    sys.exit(main())
