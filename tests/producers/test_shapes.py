import pytest
import torch
from torch import nn
from toy_producers import first

from gensocket._base.errors import UsageError
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer


@pytest.mark.parametrize("options", [{}, {"size": 30, "batch_size": 7, "resolution": 17}])
def test_contract(options):
    check_producer(lambda: Shapes(**options))


def test_batches_are_labelled_images():
    [batch] = first(Shapes(batch_size=800, resolution=8), 1)
    assert (batch["image"].shape, batch["image"].dtype) == ((800, 3, 8, 8), torch.float32)
    assert batch["image"].min() >= 0 and batch["image"].max() <= 1
    assert batch["index"].tolist() == list(range(800))
    counts = batch["label"].bincount()
    assert len(counts) == len(Shapes().info()["classes"]) and counts.min() > 70


def test_seeds_and_splits_share_no_image():
    batches = [first(Shapes(split=split), 1, seed=seed)[0] for split in "ab" for seed in (0, 1)]
    assert len(torch.cat([batch["image"] for batch in batches]).unique(dim=0)) == 4 * 64


def test_a_small_network_learns_the_labels():
    torch.manual_seed(0)
    layers = []
    for before, after in [(3, 16), (16, 32), (32, 32)]:
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4, 8))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in first(Shapes(resolution=16), 200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
    [held_out] = first(Shapes(resolution=16, split="test", batch_size=500), 1)
    assert (model.eval()(held_out["image"]).argmax(1) == held_out["label"]).float().mean() > 0.9


@pytest.mark.parametrize("options", [{"size": 0}, {"resolution": 2.5}, {"batch_size": "8"}])
def test_bad_options(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Shapes(**options)


@pytest.mark.cuda
def test_a_gpu_draws_the_same():
    [ours] = first(Shapes(), 1, device=torch.device("cuda"))
    assert ours["image"].is_cuda
    torch.testing.assert_close(ours["image"].cpu(), first(Shapes(), 1)[0]["image"])
