"""Producers that show the weights which they were made with."""

import itertools
from pathlib import Path

import torch
from torch import nn

import gensocket
from gensocket.kit import Learner

SUPPORT = Path(__file__).parent


def model(value=0.0, width=4):
    """Every weight is `value`."""
    made = nn.ModuleDict({"body": nn.Linear(width, width), "head": nn.Linear(width, 2)})
    return fill(made, value)


@torch.no_grad()
def fill(module, value):
    for parameter in module.parameters():
        parameter.fill_(value)
    return module


class Mirror(gensocket.Producer):
    """Each sample has the least and the greatest weight of the learner's body, and of its head."""

    def __init__(self, size=None, batch_size=4, max_staleness=None, width=4, learner=None):
        self.size, self.batch_size, self.shuffle = size, batch_size, size is not None
        self.learner = Learner(learner or model(width=width), max_staleness)
        self.made = 0

    def setup(self, device, seed):
        self.learner.setup(device)

    def make(self, indices, epoch):
        self.made += 1
        batch = {"index": torch.tensor(indices)}
        for name, part in self.learner.latest().items():
            weights = torch.cat([one.flatten() for one in part.parameters()]).cpu()
            batch[name] = torch.stack(weights.aminmax()).repeat(len(indices), 1)
        return self.learner.stamp(batch)


class Sequential(Mirror):
    endless, indexed = True, False

    def batches(self, epoch):
        for at in itertools.count(0, self.batch_size):
            yield self.make(list(range(at, at + self.batch_size)), epoch)


def command(**options):
    """The arguments that serve a `Mirror` from `SUPPORT`."""
    options["_target_"] = "learners.Mirror"
    return ["~producer", *(f"+producer.{name}={value}" for name, value in options.items())]


def steps(loader, trained=None, *, publishes=1):
    """Batches, each with the trainer's latest version. A version's weights are its number."""
    trained, version = trained or model(), 0
    for batch in loader:
        yield batch, version
        for _ in range(publishes):
            version = loader.publish(fill(trained, version + 1))


def is_whole(batch):
    """Whether each sample was made with all the weights of its version."""
    return all((batch[name] == batch["version"][:, None]).all() for name in ("body", "head"))
