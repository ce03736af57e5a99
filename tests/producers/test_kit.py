"""Stages written with public names, around every kind of source that a server takes."""

import ast
from contextlib import closing
from pathlib import Path

import pytest
import torch
from sources import declared
from torch import distributions
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import gensocket
from gensocket import Consumer, PerSample, Producer, Server, StreamEnded, kit
from gensocket.producers.encode import Encode
from gensocket.producers.map import Map
from gensocket.producers.mix import Mix
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record
from gensocket.producers.replay import Replay
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer

CPU = torch.device("cpu")
PAIRS = TensorDataset(torch.arange(10.0), torch.arange(10))


class Noisy(kit.Stage):
    def transform(self, batch):
        batch[0] = batch[0] + torch.rand_like(batch[0]) / 4
        return batch


def shuffled(**options):
    return DataLoader(PAIRS, 4, shuffle=True, generator=torch.Generator().manual_seed(5), **options)


SOURCES = {
    "shuffled": shuffled,
    "workers": lambda: shuffled(num_workers=1, drop_last=True),
    "sampler": lambda: DataLoader(PAIRS, 4, sampler=SubsetRandomSampler(range(1, 8))),
    "uneven batches": lambda: DataLoader(PAIRS, batch_sampler=[[0], [1, 2, 3], [4, 5]]),
    "uneven list": lambda: [list(PAIRS[a:b]) for a, b in [(0, 1), (1, 2), (2, 5)]],
}


def labels(batches):
    return [batch[1].tolist() for batch in batches]


def epoch(producer, number=0, seed=0):
    with closing(producer):
        producer.setup(CPU, seed)
        return list(kit.epoch_batches(producer, seed, number))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_wrapped_source_is_served_with_its_own_order_and_length(kind, tmp_path):
    def served(source):
        with Server(source, seed=3), Consumer() as loader:
            return len(loader), loader.info["size"], labels(loader), labels(loader)

    stages = Encode(source=Noisy(SOURCES[kind]()), model=torch.neg, field=0)
    stages = Record(source=Map(source=stages, function=tuple), path=tmp_path / "r")
    assert served(stages) == served(SOURCES[kind]())


@pytest.mark.parametrize(
    "outer",
    [
        lambda stage: stage,
        lambda stage: Encode(source=stage, model=torch.neg, field=0),
        lambda stage: Replay(source=stage, shift=0),
        lambda stage: Mix(sources={"a": stage, "b": shuffled()}, batch_size=6),
    ],
    ids=["alone", "encode", "replay", "mix"],
)
def test_a_users_stage_nests_and_keeps_the_contract(outer):
    check_producer(lambda: outer(Noisy(shuffled())))


def test_a_mix_and_a_replay_read_a_loader_in_its_own_order():
    loader = shuffled()
    expected = [label for _ in range(2) for batch in labels(loader) for label in batch]
    with closing(Mix(sources={"a": shuffled()})) as mix:
        mix.setup(CPU, 0)
        assert mix.make(list(range(20)), 0)[1].tolist() == expected
    first = epoch(Replay(source=shuffled(), reuse=1, capacity=4, shift=0))[0]
    assert sorted(first[1].tolist()) == sorted(expected[:4])


def test_a_recorded_loader_plays_back(tmp_path):
    made = epoch(Record(source=shuffled(), path=tmp_path / "r"))
    assert labels(epoch(Playback(path=tmp_path / "r"))) == labels(made) == labels(shuffled())


@pytest.mark.parametrize("wrap", [iter, Noisy, lambda one: Replay(source=one, reuse=1, shift=0)])
def test_an_iterator_has_one_epoch_wrapped_or_not(wrap):
    with Server(wrap(iter(SOURCES["uneven list"]()))), Consumer() as loader:
        assert sorted(label for batch in labels(loader) for label in batch) == [0, 1, 2, 3, 4]
        with pytest.raises(StreamEnded):
            list(loader)


def test_a_stage_knows_that_a_loader_collated_its_batches():
    rows = [{"pair": [torch.tensor(n), torch.tensor(-n)]} for n in range(4)]
    with Server(Map(source=DataLoader(rows, 2), function=dict)), Consumer(batch_size=1) as loader:
        assert [[int(x) for x in batch["pair"]] for batch in loader] == [[n, -n] for n in range(4)]


def test_a_function_may_turn_collated_fields_into_samples():
    def boxes(batch):
        return PerSample({"box": torch.zeros(3)} for _ in batch[0])

    stage = Map(source=DataLoader(PAIRS, 5), function=boxes)
    assert kit.splitter_for(stage).count(epoch(stage)[0], 5) == 5


def test_noise_follows_seed_epoch_and_depth_and_spares_the_global_generator():
    def noise(stage, **when):
        return torch.cat([x - y for x, y in epoch(stage, **when)])

    loader, before = DataLoader(PAIRS, 4), torch.get_rng_state()
    once = noise(Noisy(loader))
    assert torch.equal(once, noise(Noisy(loader, batch_size=3)))
    assert not torch.allclose(once, noise(Noisy(loader), seed=1))
    assert not torch.allclose(once, noise(Noisy(loader), number=1))
    assert not torch.allclose(2 * once, noise(Noisy(Noisy(loader))), atol=1e-3)
    assert torch.equal(before, torch.get_rng_state())


def test_stages_leave_a_list_of_batches_as_it_was():
    batches = [[torch.zeros(2)]]
    epoch(Noisy(batches))
    assert epoch(Map(source=batches, function=lambda batch: batch[0].add_(1)))[0].tolist() == [1, 1]
    assert batches[0][0].tolist() == [0, 0]


def test_names_let_a_dataset_of_pairs_mix_with_a_generator():
    pairs = TensorDataset(torch.full((6, 3, 32, 32), 2.0), torch.arange(6))
    real = Map(source=DataLoader(pairs, 4), names=["image", "label"])
    sources = {"real": real, "made": Shapes(resolution=32)}
    with closing(Mix(sources=sources, labels="as_is")) as mix:
        mix.setup(CPU, 0)
        batch = mix.make(list(range(12)), 0)
    assert batch["label"][batch["source"] == 0].tolist() == list(range(6))
    assert torch.equal(batch["image"].amax((1, 2, 3)) == 2, batch["source"] == 0)


def test_map_is_built_from_its_config():
    hydra = pytest.importorskip("hydra")
    function = "producer.function={_target_:builtins.dict,_partial_:true,note:hello}"
    conf = Path(gensocket.__file__).with_name("conf")
    with hydra.initialize_config_dir(str(conf), version_base=None):
        config = hydra.compose("config", ["producer=map", function, "producer.source.size=2"])
    [batch] = epoch(hydra.utils.instantiate(config.producer, _convert_="all"))
    assert (batch["note"], len(batch["image"])) == ("hello", 2)


DRAWS = {
    "beta": lambda x: distributions.Beta(x, x).sample(),
    "dirichlet": lambda x: distributions.Dirichlet(x).rsample(),
    "gamma": lambda x: distributions.Gamma(x, x).sample(),
    "student": lambda x: distributions.StudentT(x).sample(),
    "dropout1d": lambda x: functional.dropout1d(x[:, :, 0]),
    "dropout2d": functional.dropout2d,
    "inference": torch.inference_mode()(lambda x: functional.dropout2d(x)),
    "dropout3d": lambda x: functional.dropout3d(x[..., None]),
    "alpha": torch.nn.AlphaDropout(),
    "feature alpha": torch.nn.FeatureAlphaDropout(),
    "gumbel": functional.gumbel_softmax,
    "rrelu": lambda x: torch.nn.RReLU()(-x),
    "pool": lambda x: torch.nn.FractionalMaxPool2d(2, output_size=4)(x.cumsum(-1)),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_draws_that_take_no_generator_follow_the_seed_and_the_index(kind):
    def drawn(size, seed):
        loader = DataLoader(torch.ones(4, 6, 9, 9), size)
        return torch.cat(epoch(Map(source=loader, function=DRAWS[kind]), seed=seed))

    before = torch.get_rng_state()
    assert torch.equal(drawn(4, 0), drawn(3, 0))
    assert not torch.equal(drawn(4, 0), drawn(4, 1))
    assert torch.equal(before, torch.get_rng_state())


def test_one_beta_draw_is_not_taken_for_a_batch_of_two():
    def weigh(batch):
        return distributions.Beta(2.0, 2.0).sample().expand(2)

    drawn = torch.cat(epoch(Map(source=DataLoader(PAIRS, 2), function=weigh)))
    assert len(drawn.unique()) == 5


IMAGES = TensorDataset(torch.ones(8, 3), torch.arange(8))


@pytest.mark.parametrize(
    ("names", "function"),
    [
        (None, lambda b: [b[0][:4], b[1]]),
        (None, lambda b: [b[0], b[1][:4]]),
        (None, lambda b: [b[0][:4], b[1], b[1]]),
        (None, lambda b: [b[0][:4], b[1][:4]]),
        (None, lambda b: [torch.cat([one, one]) for one in b]),
        (["x", "y"], lambda b: {**b, "x": b["x"][:4]}),
    ],
)
def test_a_transform_that_changes_the_rows_is_refused(names, function):
    with pytest.raises(kit.UsageError, match=r"given 8 samples, but returned (4|16) rows"):
        epoch(Map(source=DataLoader(IMAGES, 8), names=names, function=function))


@pytest.mark.parametrize(
    "function", [lambda b: [*b, b[0].mean(0, keepdim=True)], lambda b: [b[0], torch.ones(1), b[1]]]
)
def test_whole_batch_fields_and_skipped_samples_are_no_change_of_rows(function):
    loader = DataLoader(IMAGES, 8, collate_fn=lambda rows: list(IMAGES[: len(rows) - 1]))
    [batch] = epoch(Map(source=declared(loader), function=function))
    assert sorted(map(len, batch)) == [1, 7, 7]


def test_a_mix_names_a_source_with_extra_rows():
    loader = DataLoader(IMAGES, 4, collate_fn=lambda rows: list(IMAGES[: 2 * len(rows)]))
    with pytest.raises(kit.UsageError, match="'a' gave 2 rows for 1 samples"):
        epoch(Mix(sources={"a": declared(loader)}))


def test_a_stage_that_mixes_rows_is_checked_per_batch():
    def mixup(batch):
        return batch[0] + batch[0][torch.randperm(len(batch[0]))] * torch.rand(())

    with pytest.raises(AssertionError, match="pass per_batch=True"):
        check_producer(lambda: Map(source=shuffled(), function=mixup))
    check_producer(lambda: Map(source=shuffled(), function=mixup), per_batch=True)


def test_the_check_catches_a_change_in_place_at_any_depth():
    class Doubles(kit.Stage):
        def transform(self, batch):
            return [batch[0].mul_(2), batch[1]]

    with pytest.raises(AssertionError, match=r"Doubles changed batch\[0\] in place"):
        check_producer(lambda: Noisy(Doubles(shuffled())))


def test_a_dotted_target_is_shown_its_spelling():
    hydra = pytest.importorskip("hydra")
    from gensocket._cli.hydra_app import describe_mistake

    conf = Path(gensocket.__file__).with_name("conf")
    with (
        hydra.initialize_config_dir(str(conf), version_base=None),
        pytest.raises(hydra.errors.HydraException) as caught,
    ):
        hydra.compose("config", ["producer=map", "producer.function._target_=my.crop"])
    assert "'producer.function={_target_:" in describe_mistake(caught.value)


class NoInit(Noisy):
    def __init__(self, source):
        self.loader = source


class NoSetup(Noisy):
    def setup(self, device, seed):
        self.device = device


class Repeats(Noisy):
    def epoch_order(self, epoch):
        return [0] * self.size


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Noisy("shapes"), "producer@producer.source=shapes"),
        (lambda: Noisy(PAIRS), "Wrap it in a DataLoader"),
        (lambda: Noisy(SOURCES["sampler"](), batch_size=2), "DataLoader has no batch_size"),
        (lambda: Noisy(Noisy(SOURCES["uneven list"]()), batch_size=2), "list has no batch_size"),
        (lambda: kit.Stage(shuffled()), "needs a method transform"),
        (lambda: NoInit(shuffled()), r"must call super\(\).__init__"),
        (lambda: NoSetup(shuffled()), r"must call super\(\).setup"),
        (lambda: Repeats(shuffled()), "exactly once"),
        (lambda: Map(source=shuffled()), "function must be callable"),
        (lambda: Map(source=shuffled(), function="my.crop"), "_partial_"),
        (lambda: Map(source=shuffled(), function=lambda batch: None), "Return the batch"),
        (lambda: Map(source=shuffled(), names="xy"), "names must be"),
        (lambda: Map(source=shuffled(), names=["x", "x"]), "names must be"),
        (lambda: Map(source=shuffled(), names=["x"]), "have 2 items"),
        (lambda: Map(source=Shapes(size=2), names=["x"]), "already names"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(kit.UsageError, match=message):
        epoch(build())


def test_an_attribute_hides_no_hook():
    class Own(Producer):
        size, batch_size, shuffle = 4, 4, True

        def make(self, indices, epoch):
            return [torch.zeros(4), torch.tensor(indices)]

    stage = Noisy(Own())
    stage.transform = stage.wrapped = stage.set_config = stage.epoch_order = "an argument"
    with Server(stage), Consumer() as loader:
        assert sorted(labels(loader)[0]) == [0, 1, 2, 3]


def test_read_ahead_is_bounded_cancels_the_rest_and_raises_in_order():
    begun, cancelled = [], []
    with kit.opened(
        kit.read_ahead(lambda n: begun.append(n) or n, range(9), 3, cancelled.append)
    ) as ahead:
        assert (next(ahead), next(ahead), begun) == (0, 1, [0, 1, 2, 3])
    assert cancelled == [2, 3]
    ahead = kit.read_ahead(str, (2 // n for n in (2, 1, 0)), 5)
    assert (next(ahead), next(ahead)) == ("1", "2")
    with pytest.raises(ZeroDivisionError):
        next(ahead)


@pytest.mark.parametrize("value", [-0.1, 1, True, "0.5", None, float("nan"), float("inf")])
def test_a_number_out_of_range_is_refused(value):
    assert kit.checks.number("shift", 0, least=0, below=1) == 0
    with pytest.raises(kit.UsageError, match="shift must be a number of at least 0 and below 1"):
        kit.checks.number("shift", value, least=0, below=1)


def test_producers_import_nothing_private():
    files = list(Path(gensocket.__file__).with_name("producers").resolve().rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in node.names:
                    assert not (start + name.name).startswith(("gensocket._", "gensocket.kit._")), (
                        file
                    )


def test_the_kit_documents_each_name_and_shows_its_checks():
    assert all(getattr(kit, name).__doc__ for name in kit.__all__)
    public = [name for name in dir(kit.checks) if not name.startswith("_")]
    assert public == ["flag", "function", "location", "names", "number", "one_of", "whole"]
