"""Producers for the cluster tests, which replicas import, and ways to serve and check them."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch

from gensocket import Producer
from gensocket._base.seeds import derive_seed
from gensocket.kit import epoch_batches


class Noise(Producer):
    """Each batch is large enough for Ray's object store. `notes` gets a line per batch made."""

    def __init__(self, size=None, batch_size=4, notes=None, fail_at=None, die_at=None):
        self.size, self.batch_size, self.shuffle = size, batch_size, size is not None
        self.notes, self.fail_at, self.die_at = notes, fail_at, die_at

    def setup(self, device, seed):
        self.seed = seed

    def make(self, indices, epoch):
        if self.fail_at in indices:
            raise KeyError(f"no sample {self.fail_at}")
        if self.die_at in indices and not (mark := Path(f"{self.notes}.died")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.004 * (indices[0] % 3))  # So that replicas finish out of order.
        if self.notes:
            with open(self.notes, "a") as notes:
                notes.write(f"{os.getpid()} {epoch} {indices[0]}\n")
        rngs = [np.random.default_rng(derive_seed(self.seed, epoch, i)) for i in indices]
        return {
            "image": torch.from_numpy(np.stack([rng.random(8192, np.float32) for rng in rngs])),
            "index": torch.tensor(indices),
            "text": [f"é{index}" for index in indices],
        }

    def info(self):
        return {"classes": ["a", "b"], "skipped": 1}  # One for each process.

    def close(self):
        if self.notes:
            Path(f"{self.notes}.closed-{os.getpid()}").touch()


class ReadsAhead(Producer):
    """Takes every request on offer before it answers one, and says how many that was."""

    def __init__(self, go):
        self.go = go

    def make_many(self, requests, epoch):
        while not os.path.exists(self.go):
            time.sleep(0.01)
        taken = list(requests)
        for indices in taken:
            if indices == [-1]:
                raise KeyError("minus one")
            yield {"index": torch.tensor(indices), "together": len(taken), "epoch": epoch}


class InOrder(Producer):
    def batches(self, epoch):
        yield torch.zeros(2)


class HoldsALock(Noise):
    def __init__(self):
        self.lock = threading.Lock()


def noise(folder, **arguments):
    """The command's arguments for serving `Noise`."""
    (folder / "producer").mkdir(exist_ok=True)
    (folder / "producer" / "noise.yaml").write_text("_target_: cluster_producers.Noise\n")
    keys = [f"+producer.{key}={value}" for key, value in arguments.items()]
    return ["--config-dir", folder, "producer=noise", *keys]


def serve_on_ray(processes, *arguments):
    # Started here, so that this module is found as a user's own would be.
    small_store = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**28)}
    options = {"cwd": Path(__file__).parent, "env": small_store, "warm": False}
    return processes.serve(*arguments, "cluster=ray", "device=cpu", **options)


def expected(producer, epochs, seed=0):
    """Each epoch's batches, as one producer in this process makes them."""
    producer.setup(torch.device("cpu"), seed)
    return [list(epoch_batches(producer, seed, epoch)) for epoch in range(epochs)]


def assert_same(batches, wanted):
    assert [batch["index"].tolist() for batch in batches] == [w["index"].tolist() for w in wanted]
    for batch, want in zip(batches, wanted, strict=True):
        assert torch.equal(batch["image"], want["image"])
        assert batch["text"] == want["text"]
