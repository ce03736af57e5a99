"""Saved states with what version 2 added: a bit for each sample, and a sequential source's epoch.

`data/states-v2.json` is what the release at commit b11e8e0 printed for these cases. Never write it
from newer code. To add a case, run this file with a checkout of that commit, and take the new line:

    PYTHONPATH=.:tests/support python path/to/released_states_v2.py
"""

import itertools
import json
import os
import tempfile

from released_states import SEED, build, samples

from gensocket import Consumer, Server

OWN = {"on_lag": "own_pace"}
# A source of `released_states`, the trainer's options, and its steps into the second pass.
CASES = {
    "own pace": ("shapes, joined late", OWN, 3),
    "own pace, in a batch": ("shapes", OWN | {"batch_size": 4}, 1),
    "own pace, between passes": ("shapes", OWN, 0),
    "own pace, in steps": ("shapes, joined late", OWN | {"steps_per_epoch": 3}, 1),
    "own pace, loader": ("shuffled loader, joined late", OWN | {"batch_size": 3}, 3),
    "own pace, drop_last": ("shuffled loader, drop_last", OWN, 1),
    "own pace, in order": ("in-order loader", OWN | {"batch_size": 4}, 1),
    "own pace, endless": ("shapes, endless", OWN | {"steps_per_epoch": 3}, 1),
    "sequential, between passes": ("replay", {}, 0),
    "own sampler, between passes": ("loader, own sampler", {}, 0),
}


def save(case, scratch):
    """A state, and the rest of its pass."""
    source, options, steps = CASES[case]
    with Server(build(source, scratch), seed=SEED, slots=2), Consumer(**options) as loader:
        list(loader)
        second = iter(loader)
        list(itertools.islice(second, steps))
        return {"state": loader.state_dict(), "rest": samples(second)}


def resume(case, scratch, state):
    source, options, _ = CASES[case]
    with Server(build(source, scratch), seed=SEED, slots=2), Consumer(**options) as loader:
        loader.load_state_dict(state)
        return samples(loader)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["GENSOCKET_DIR"]:
        folder = os.environ["GENSOCKET_DIR"]
        lines = [f"{json.dumps(case)}: {json.dumps(save(case, folder))}" for case in CASES]
    print("{", ",\n".join(lines), "}", sep="\n")
