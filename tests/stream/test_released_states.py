"""Users' checkpoints hold states that a release wrote, which hash class names and shuffles."""

import json
from pathlib import Path

import pytest
import released_states
import released_states_v2
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

from gensocket import Consumer, Server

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


def test_a_datapipes_state_finishes_its_pass_and_its_epochs_are_torchs_own():
    def pipe(**options):
        shuffled = IterableWrapper(range(40)).shuffle().sharding_filter()
        return DataLoader(shuffled, 4, num_workers=2, **options)

    saved = json.loads((Path(__file__).parents[1] / "data/state-v1-datapipe.json").read_text())
    with Server(pipe()), Consumer() as loader:
        loader.load_state_dict(saved["state"])
        assert torch.cat(list(iter(loader))).tolist() == saved["rest"]
    served, plain = (pipe(generator=torch.Generator().manual_seed(1)) for _ in range(2))
    expected = [torch.cat([*iter(plain)]).tolist() for _ in range(2)]
    with Server(served, epochs=2), Consumer() as loader:
        assert [torch.cat([*iter(loader)]).tolist() for _ in range(2)] == expected
