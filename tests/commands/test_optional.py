"""The suite on a machine that has only the required packages."""

import subprocess
import sys

from optional import OPTIONAL
from processes import DEADLINE, ROOT


def test_every_module_is_collected_or_skipped():
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL})); import pytest; "
        "sys.exit(pytest.main(['-m', 'cuda', '--collect-only', '-q', '-p', 'no:cacheprovider']))"
    )
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=2 * DEADLINE
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "needs av" in run.stdout and "needs nbformat" in run.stdout
    for module in ("transports", "diffusion", "encode", "host_syncs", "replay"):
        assert f"test_{module}.py::" in run.stdout
