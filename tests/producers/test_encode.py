from collections import OrderedDict

import pytest
import torch
from PIL import Image
from torch import nn
from toy_producers import Counting, Numbers, ReadsAhead, Skipping, column, first, running

import gensocket
from gensocket._base.errors import UsageError
from gensocket.producers.encode import Encode
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer

RESNET = "timm/resnet18.a1_in1k"


def pictures(images):
    return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]


def doubled(source, **options):
    return Encode(source=source, model=lambda value: value * 2, field="value", **options)


@pytest.fixture(scope="module")
def tiny_vit(tmp_path_factory):
    from tiny_transformers import save_with_processor, vit

    folder = tmp_path_factory.mktemp("vit")
    return folder, save_with_processor(vit(), folder)


@pytest.mark.parametrize(
    "source", [Numbers, ReadsAhead, lambda: Skipping(size=9), lambda: Counting(size=9)]
)
def test_contract(source):
    check_producer(lambda: doubled(source()))


def test_it_takes_the_form_of_its_source():
    source = ReadsAhead(size=20, shuffle=True)
    encode = doubled(source, batch_size=5)
    [batch] = first(encode, 1)
    assert batch["features"].equal(batch["value"] * 2)
    assert (encode.indexed, encode.size, encode.shuffle, len(batch["value"])) == (True, 20, True, 5)
    assert (len(source.requested), source.open) == (3, 0)
    assert not doubled(Counting()).indexed


def test_a_module_is_frozen_and_soft_labels_have_a_temperature():
    model = nn.Sequential(nn.Linear(1, 3), nn.Dropout())
    encode = Encode(
        source=Numbers(), model=model, field="value", output="soft_label", temperature=4
    )
    [batch] = first(encode, 1)
    torch.testing.assert_close(batch["soft_label"], (model[0](batch["value"]) / 4).softmax(1))
    assert not batch["soft_label"].requires_grad and not batch["soft_label"].is_inference()


def test_a_batch_of_no_samples_keeps_its_shape():
    source = Skipping(size=3, batch_size=1)
    batches = first(Encode(source=source, model=nn.Linear(1, 5), field="value"))
    assert [batch["features"].shape for batch in batches] == [(1, 5), (0, 5), (1, 5)]


def test_a_batch_size_is_not_made_up_for_a_source_without_one():
    class Fixed(gensocket.Producer):
        size = 6

        def batches(self, epoch):
            return [{"value": torch.ones(2)}] * 3

    with pytest.raises(UsageError, match="Fixed has no batch_size"):
        first(doubled(doubled(Fixed()), key="again", batch_size=4))
    with gensocket.Server(doubled(Fixed())), gensocket.Consumer() as loader:
        assert len(list(loader)) == 3
        assert loader.info["batch_size"] == 2


def test_two_encoders_and_no_input():
    [batch] = first(doubled(doubled(Numbers()), key="again", keep_field=False), 1)
    assert list(batch) == ["index", "epoch", "features", "again"]


def test_a_tuple_gains_a_last_item():
    class Pairs(Numbers):
        def make(self, indices, epoch):
            return torch.tensor(indices).numpy(), "constant"

    [(_, constant, features)] = first(Encode(source=Pairs(), model=torch.neg, field=0), 1)
    assert (constant, features.tolist()) == ("constant", [0, -1, -2, -3])


def test_timm_teacher_matches_timm():
    import timm

    state = torch.get_rng_state()
    source = Shapes(batch_size=2, resolution=224, pixels="uint8")
    encode = Encode(source=source, model=RESNET, output="logits", layers=["fc"])
    [batch] = first(encode, 1)
    assert torch.get_rng_state().equal(state)
    model = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(picture) for picture in pictures(batch["image"])]))
    torch.testing.assert_close(batch["logits"], expected, atol=1e-3, rtol=0)
    assert batch["fc"].equal(batch["logits"])
    about = encode.info()["encoders"]["logits"]
    assert (len(about["revision"]), len(about["classes"])) == (40, 1000)
    assert encode.info()["classes"] == Shapes().info()["classes"]


def test_dinov2_matches_its_own_preprocessing():
    import transformers

    [batch] = first(Encode(source=Shapes(batch_size=1, pixels="uint8")), 1)
    name = "facebook/dinov2-small"
    processor = transformers.AutoImageProcessor.from_pretrained(name, local_files_only=True)
    pixels = processor(pictures(batch["image"]), return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name, local_files_only=True)(**pixels)
    assert batch["features"].shape == (1, 384)
    torch.testing.assert_close(batch["features"], expected.pooler_output, atol=1e-4, rtol=0)


def test_a_local_classifier_gives_features_of_grey_bytes(tiny_vit):
    class Grey(Shapes):
        def make(self, indices, epoch):
            return {"image": (super().make(indices, epoch)["image"][:, :1] * 255).byte()}

    folder, model = tiny_vit
    check_producer(lambda: Encode(source=Grey(resolution=9), model=folder), tolerance=1e-4)
    [batch] = first(Encode(source=Grey(), model=folder), 1)
    pixels = (batch["image"] / 255 * 2 - 1).expand(-1, 3, -1, -1)
    torch.testing.assert_close(batch["features"], model.vit(pixels).last_hidden_state[:, 0])


def test_images_that_are_already_normalised_are_refused(tiny_vit):
    source = Encode(source=Shapes(), model=lambda image: image * 2 - 1, key="signed")
    with pytest.raises(UsageError, match="normalises them itself"):
        first(Encode(source=source, model=tiny_vit[0], field="signed"), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "soft_label"}, "no weights for .*classifier"),
        ({"output": "pixels"}, "output must be one of"),
        ({"dtype": "half"}, "dtype must be one of"),
        ({"model": "./no/such/folder"}, "No model './no/such/folder'"),
        ({"model": torch.neg, "field": "picture"}, r"Set field to one of \['image'"),
        ({"model": torch.neg, "key": "label"}, "already has 'label'"),
        ({"model": lambda image: [image]}, "must return a tensor"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        first(Encode(source=Shapes(), **options), 1)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], ids=["cpu", "gpu"]
)
def test_half_precision_stays_close(device, tiny_vit):
    def features(dtype, device):
        encode = Encode(source=Shapes(), model=tiny_vit[0], dtype=dtype)
        return first(encode, 1, device=torch.device(device))[0]["features"]

    half = features("bfloat16" if device == "cpu" else "auto", device)
    assert (half.dtype, half.device.type) == (torch.float32, device)
    assert 0 < (half.cpu() - features("float32", "cpu")).abs().max() < 0.1


def test_a_model_that_works_in_place_leaves_the_field_alone():
    [batch] = first(Encode(source=Numbers(), model=lambda x: x.add_(1), field="value"), 1)
    assert batch["value"].flatten().tolist() == [0, 1, 2, 3]
    assert batch["features"].flatten().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("model", [lambda x: x.sum(), lambda x: x.sum(0)])
def test_a_model_must_give_a_row_per_sample(model):
    with pytest.raises(UsageError, match=r"one row per sample.* for 4 samples"):
        first(Encode(source=Numbers(), model=model, field="value"), 1)


@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_dtype_and_not_the_checkpoint_sets_the_precision(tmp_path, family):
    import tiny_transformers

    def run(saved, dtype):
        model = getattr(tiny_transformers, family)().bfloat16().to(saved)
        tiny_transformers.save_with_processor(model, tmp_path / str(saved))
        encode = Encode(source=Shapes(batch_size=2), model=tmp_path / str(saved), dtype=dtype)
        with running(encode) as batches:
            return next(batches)["features"], encode._run.module.dtype

    exact, _ = run(torch.float32, "float32")
    features, dtype = run(torch.bfloat16, "float32")
    assert features.equal(exact) and dtype == torch.float32
    features, dtype = run(torch.float32, "bfloat16")
    assert 0 < (features - exact).abs().max() < 0.1 and dtype == torch.bfloat16


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_tensor_of_a_nested_field_goes_to_the_device(device):
    class Nested(Numbers):
        def make(self, indices, epoch):
            value = super().make(indices, epoch)["value"]
            return {"value": OrderedDict(one=value, more=[value + 1, (value + 2,)])}

    def model(value):
        assert type(value) is OrderedDict
        parts = value["one"], value["more"][0], value["more"][1][0]
        assert {part.device.type for part in parts} == {device}
        return torch.cat(parts, 1)

    encode = Encode(source=Nested(), model=model, field="value")
    [batch] = first(encode, 1, device=torch.device(device))
    assert batch["features"].shape == (4, 3) and batch["value"]["one"].is_cpu


DRAWS = {
    "randn_like": torch.randn_like,
    "randn": lambda x: torch.randn(*x.shape, device=x.device),
    "randint": lambda x: torch.randint(10**6, x.shape, device=x.device),
    "dropout": lambda x: nn.functional.dropout(torch.ones_like(x)),
    "sample": lambda x: torch.distributions.Normal(x, 1).sample(),
    "rsample": lambda x: torch.distributions.Normal(x, 1).rsample(),
    "multinomial": lambda x: torch.multinomial(x + 1, 8),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_models_draws_follow_the_seed_the_epoch_and_the_index(draw, device):
    class Sequential(gensocket.Producer):
        def batches(self, epoch):
            return (Numbers().make([at, at + 1], epoch) for at in (0, 2, 4))

    def model(value):
        return DRAWS[draw](value.new_zeros(len(value), 64))

    def drawn(source, **options):
        encode = Encode(source=source, model=model, field="value")
        batches = first(encode, device=torch.device(device), **options)
        return dict(zip(column(batches, "index"), column(batches, "features"), strict=True))

    state = torch.get_rng_state()
    usual = drawn(Numbers(size=7))
    assert len(set(map(tuple, usual.values()))) == 7
    assert drawn(Numbers(size=7, batch_size=3, shuffle=True)) == usual
    assert drawn(Skipping(size=7)) == {index: usual[index] for index in (0, 2, 3, 5, 6)}
    assert drawn(Numbers(size=7), seed=1)[0] != usual[0] != drawn(Numbers(size=7), epoch=1)[0]
    sequential = drawn(Sequential())
    assert drawn(Sequential()) == sequential and sequential[0] != sequential[4]
    assert torch.get_rng_state().equal(state)


def test_a_compiled_model_stays_one_graph():
    graphs = []
    layers = nn.Sequential(nn.Linear(1, 3), nn.ReLU(), nn.Dropout(), nn.Linear(3, 2))
    model = torch.compile(layers, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    batches = first(Encode(source=Numbers(size=12), model=model, field="value"))
    torch.testing.assert_close(batches[2]["features"], layers(batches[2]["value"]))
    assert len(graphs) == 1


def test_a_compiled_model_draws_as_it_would_uncompiled():
    def noisy(value):
        return (value * 2 + torch.randn_like(value)).tanh()

    def features(model):
        return column(first(Encode(source=Numbers(size=8), model=model, field="value")), "features")

    assert features(torch.compile(noisy, backend="eager")) == features(noisy)
