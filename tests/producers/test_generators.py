"""A stage's private generators: one for each device, however that is written."""

import pytest
import torch

from gensocket._source.generators import RowGenerators, _generator
from gensocket.kit import OwnGenerators


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize(
    "names", [("cpu", "cpu:0"), pytest.param(("cuda", "cuda:0", 0), marks=pytest.mark.cuda)]
)
def test_no_name_of_a_device_repeats_anothers_draws(names, rows):
    with RowGenerators(0, lambda: [1, 2]) if rows else OwnGenerators(0):
        draws = [torch.randn(2, 8, device=name) for name in names]
        draws.append(torch.randn_like(draws[0]))
    assert len({tuple(draw.flatten().tolist()) for draw in draws}) == len(draws)


def test_only_a_second_device_of_one_kind_gets_another_seed():
    cpu, gpu = torch.device("cpu"), torch.device("cuda", 0)
    seeds = [_generator(cpu, 7, used).initial_seed() for used in ([], [gpu], [cpu], [cpu, cpu])]
    assert seeds[:2] == [7, 7] and len(set(seeds)) == 3
