"""Users' checkpoints hold states that a release wrote, which hash class names and shuffles."""

import json
from pathlib import Path

import pytest
import released_states
import released_states_v2

DATA = Path(__file__).parents[1] / "data"
RELEASED, RELEASED_2 = (json.loads((DATA / f"states-v{n}.json").read_text()) for n in (1, 2))


def test_every_case_has_a_released_state():
    assert list(RELEASED) == released_states.CASES
    assert list(RELEASED_2) == list(released_states_v2.CASES)


@pytest.mark.parametrize("case", RELEASED)
def test_a_version_1_state_finishes_its_pass(case, tmp_path):
    state, then = RELEASED[case]["state"], RELEASED[case]["result"]
    now = released_states.resume(case, tmp_path, state)
    if then["warnings"]:  # That release could only begin again.
        _, unbroken = released_states.save(case, tmp_path)
        then = {"samples": unbroken, "passes": 3, "warnings": []}
    if state["cuts"]:  # Its later epochs now have their own order.
        for result in (now, then):
            result["samples"][1] = sorted(result["samples"][1].split())
    assert now == then


@pytest.mark.parametrize("case", RELEASED_2)
def test_a_version_2_state_finishes_its_pass(case, tmp_path):
    saved = RELEASED_2[case]
    assert released_states_v2.resume(case, tmp_path, saved["state"]) == saved["rest"]
