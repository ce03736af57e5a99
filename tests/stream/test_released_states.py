"""Users' checkpoints hold states that a release wrote, which hash class names and shuffles."""

import json
from pathlib import Path

import pytest
import released_states

RELEASED = json.loads((Path(__file__).parents[1] / "data" / "states-v1.json").read_text())


def test_every_case_has_a_released_state():
    assert list(RELEASED) == released_states.CASES


@pytest.mark.parametrize("case", RELEASED)
def test_a_released_state_leads_to_what_it_did_in_the_release(case, tmp_path):
    state, result = RELEASED[case]["state"], RELEASED[case]["result"]
    assert released_states.resume(case, tmp_path, state) == result
