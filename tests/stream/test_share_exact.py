"""A run that shares gets the bits of its plain DataLoader, whatever the others do."""

import os
import random
import signal
from dataclasses import replace

import pytest
from shared_runs import (
    DATASETS,
    SIZE,
    Buffered,
    CachesDraws,
    Counting,
    Noisy,
    Runs,
    Script,
    Still,
    mix_up,
)


@pytest.fixture
def runs(processes, tmp_path):
    return Runs(processes, tmp_path)


def random_script(rng, dataset):
    workers = rng.choice([0, 1, 2])
    persistent = rng.random() < 0.3
    # How far persistent workers have read when a pass is left depends on timing, also alone.
    first = None if workers and persistent else rng.choice([None, 2, 7])
    return Script(
        dataset,
        rng.choice(["in order", "shuffled", "weighted", "rank"]),
        rng.choice([4, 5, None]),
        workers,
        persistent,
        generator=rng.random() < 0.5,
        collate=rng.choice([None, None, mix_up]),
        passes=(first, None),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARE_CASES", 14))))
def test_random_runs_get_what_they_would_alone(runs, stream_dir, seed):
    rng = random.Random(seed)
    script = random_script(rng, DATASETS[seed % len(DATASETS)])
    share = rng.choice([{}, {}, {"seed": 3}])
    changes = [{"global_seed": 1}, {"changes_at": 6}, {"pause": 0.01}, {"batch_size": 8}]
    other = replace(script, **rng.choice(changes))
    halt = rng.randrange(2, 12), rng.choice([signal.SIGKILL, signal.SIGSTOP])
    alone = share or None
    expected = [runs.alone(script, alone), runs.alone(other, alone)]
    halted, *survivors = runs.start((script, share, *halt), (script, share), (other, share))
    assert [child.receive() for child in survivors] == expected, (script, other, share)
    for child in survivors:
        child.wait()
    halted.kill()
    (last,) = runs.start((replace(script, workers=0, passes=(0,)), {}))
    assert last.wait() == 0 and not os.listdir(stream_dir)


@pytest.mark.parametrize(
    ("script", "seeds"),
    [
        (Script(Noisy, workers=2), (0, 0)),
        (Script(Noisy, "weighted", collate=mix_up), (0, 0)),
        (Script(Still, "in order", workers=1, persistent=True), (0, 1)),
        (Script(Counting), (0, 0)),
        (Script(CachesDraws, workers=1, persistent=True), (0, 0)),
        (Script(Buffered, workers=1), (0, 0)),
    ],
)
def test_runs_that_would_read_the_same_read_it_once(runs, script, seeds):
    scripts = [replace(script, passes=(None,) * 4, global_seed=seed) for seed in seeds]
    children = runs.start(*((one, {}) for one in scripts))
    assert [child.receive() for child in children] == list(map(runs.alone, scripts))
    assert runs.loads(*children) < 1.8 * 4 * SIZE


def test_with_a_seed_other_models_batch_sizes_and_workers_share(runs):
    first = Script(passes=(None,) * 4, workers=1)
    scripts = first, replace(first, global_seed=1, batch_size=6, workers=0)
    children = runs.start(*((one, {"seed": 0}) for one in scripts))
    assert [child.receive() for child in children] == [runs.alone(s, {"seed": 0}) for s in scripts]
    assert runs.loads(*children) < 1.8 * 4 * SIZE


def test_an_iterator_catches_up_under_the_settings_that_it_had(runs):
    leader = Script(Buffered, passes=(None,))
    follower = replace(leader, changes_at=8, pause=0.015)
    children = runs.start((leader, {}), (follower, {}))
    assert children[1].receive() == runs.alone(follower)
