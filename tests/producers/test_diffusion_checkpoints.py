"""Checkpoints as people have them: variants, single files, LoRAs and old configs."""

import json
import re
import shutil

import diffusers
import pytest
import tiny_pipelines as tiny
import torch
from local_hub import local_hub
from safetensors.torch import save_file
from tiny_pipelines import CPU, ready

from gensocket._base.errors import UsageError
from gensocket.producers._diffusion.loading import dtypes_for, load_pipeline
from gensocket.producers.diffusion import Diffusion
from gensocket.producers.text_to_image import TextToImage

# From diffusers' names to those of the original Stable Diffusion, for the tiny model's layers.
UNET_NAMES = {
    r"time_embedding.linear_1": "time_embed.0",
    r"time_embedding.linear_2": "time_embed.2",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets.\d).norm1": r"\1.in_layers.0",
    r"(resnets.\d).conv1": r"\1.in_layers.2",
    r"(resnets.\d).norm2": r"\1.out_layers.0",
    r"(resnets.\d).conv2": r"\1.out_layers.3",
    r"time_emb_proj": "emb_layers.1",
    r"conv_shortcut": "skip_connection",
    r"down_blocks.0.resnets.0": "input_blocks.1.0",
    r"down_blocks.0.attentions.0": "input_blocks.1.1",
    r"mid_block.resnets.0": "middle_block.0",
    r"mid_block.attentions.0": "middle_block.1",
    r"mid_block.resnets.1": "middle_block.2",
    r"up_blocks.0.resnets.(\d)": r"output_blocks.\1.0",
    r"up_blocks.0.attentions.(\d)": r"output_blocks.\1.1",
}
VAE_NAMES = {
    r"conv_norm_out": "norm_out",
    r"down_blocks.(\d).resnets": r"down.\1.block",
    r"down_blocks.0.downsamplers.0": "down.0.downsample",
    r"up_blocks.0.resnets": "up.1.block",
    r"up_blocks.1.resnets": "up.0.block",
    r"up_blocks.0.upsamplers.0": "up.1.upsample",
    r"mid_block.resnets.0": "mid.block_1",
    r"mid_block.resnets.1": "mid.block_2",
    r"mid_block.attentions.0": "mid.attn_1",
    r"group_norm": "norm",
    r"to_out.0": "proj_out",
    r"to_([qkv])": r"\1",
}


def renamed(part, prefix, names):
    weights = {}
    for name, weight in part.state_dict().items():
        for old, new in names.items():
            name = re.sub(old, new, name)
        weights[prefix + name] = weight.contiguous()
    return weights


def image_of(model, **options):
    return ready(TextToImage(model=model, prompts="a", steps=2, **options)).make([0], 0)["image"]


def stock(folder):
    return diffusers.StableDiffusionPipeline.from_pretrained(folder)


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sd")
    tiny.save_stable_diffusion(folder)
    return folder


@pytest.fixture(scope="module")
def weights(sd):
    pipeline = stock(sd)
    text = {r"^(text_model\.)?": "text_model."}
    return (
        renamed(pipeline.unet, "model.diffusion_model.", UNET_NAMES)
        | renamed(pipeline.vae, "first_stage_model.", VAE_NAMES)
        | renamed(pipeline.text_encoder, "cond_stage_model.transformer.", text)
    )


@pytest.fixture
def configs(sd, tmp_path):
    return shutil.copytree(sd, tmp_path / "sd", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with local_hub(tmp_path_factory.mktemp("cache"), monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize(
    ("index", "precision", "expected"),
    [
        ({"_class_name": "StableDiffusionXLPipeline", "unet": []}, "auto", torch.float16),
        ({"_class_name": "DiTPipeline"}, "auto", torch.float16),
        ({"_class_name": "FluxPipeline"}, "auto", torch.bfloat16),
        ({"_class_name": "SanaPipeline"}, "auto", torch.bfloat16),
        ({"_class_name": "FluxPipeline"}, "float32", torch.float32),
        ({"unet": [], "scheduler": ["diffusers", "ScoreSdeVeScheduler"]}, "auto", torch.float32),
    ],
)
def test_a_gpus_precision_depends_on_the_model(index, precision, expected):
    assert dtypes_for(index, precision, torch.device("cuda")) == {"default": expected}
    assert dtypes_for(index, "auto", CPU) == {"default": torch.float32}


def test_score_based_weights_are_never_rounded(tmp_path):
    unet = tiny.unet(time_embedding_type="fourier")
    diffusers.ScoreSdeVePipeline(unet, diffusers.ScoreSdeVeScheduler()).save_pretrained(tmp_path)
    pipeline, _ = load_pipeline(str(tmp_path), None, None, "float16", CPU)
    assert torch.equal(pipeline.unet.time_proj.weight, unet.time_proj.weight)


def test_a_vq_model_without_a_scaling_factor_is_not_scaled(tmp_path):
    unet = tiny.unet()
    vqvae = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4)
    torch.nn.init.normal_(vqvae.quantize.embedding.weight)
    scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction")
    diffusers.LDMPipeline(vqvae, unet, scheduler).save_pretrained(tmp_path)
    file = tmp_path / "vqvae/config.json"
    config = json.loads(file.read_text())
    del config["scaling_factor"]

    def image(**factor):
        file.write_text(json.dumps(config | factor))
        return ready(Diffusion(model=tmp_path, steps=2)).make([0], 0)["image"]

    assert torch.equal(image(), image(scaling_factor=1.0))
    assert not torch.equal(image(), image(scaling_factor=0.18215))


def test_variants(tmp_path):
    def bias(variant):
        pipeline, _ = load_pipeline(str(tmp_path), None, variant, "float32", CPU)
        return pipeline.unet.conv_out.bias[0].item()

    def save(variant, value):
        pipeline = tiny.ddpm()
        torch.nn.init.constant_(pipeline.unet.conv_out.bias, value)
        pipeline.to(torch.float16).save_pretrained(tmp_path, variant=variant)

    save("fp16", 1)
    assert bias(None) == 1
    save("ema", 2)
    with pytest.raises(UsageError, match="Set variant to ema or fp16"):
        bias(None)
    save(None, 3)
    assert [bias(variant) for variant in ("fp16", "ema", None)] == [1, 2, 3]
    with pytest.raises(UsageError, match="no variant 'bf16'"):
        bias("bf16")


def test_a_folder_of_fp16_files_serves_text_to_image(sd, tmp_path):
    stock(sd).to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    torch.testing.assert_close(image_of(tmp_path), image_of(sd), atol=0.02, rtol=0)


def test_a_pipeline_is_downloaded_once_and_a_cached_variant_must_be_named(sd, tmp_path, hub):
    hub.models["some/pipeline"] = both = shutil.copytree(sd, tmp_path / "both")
    stock(sd).to(torch.float16).save_pretrained(both, variant="fp16")
    half = image_of("some/pipeline", variant="fp16")
    assert half.equal(image_of(both, variant="fp16"))
    assert all("fp16" in file for file in hub.fetched if file.endswith(".safetensors"))
    with hub.unreachable():
        assert image_of("some/pipeline", variant="fp16").equal(half) and not hub.refused
        with pytest.raises(UsageError, match="set variant=fp16"):
            image_of("some/pipeline")
    assert image_of("some/pipeline").equal(image_of(sd))
    assert len(set(hub.fetched)) == len(hub.fetched)


def test_a_tokenizer_without_its_files_is_refused(sd, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer.json", "vocab.json", "merges.txt")
    with pytest.raises(UsageError, match=r"vocabulary|Cannot load"):
        image_of(shutil.copytree(sd, tmp_path / "sd", ignore=ignore))


def test_a_single_file_gives_the_images_of_its_folder(sd, weights, configs, hub):
    expected = image_of(sd)
    save_file(weights, configs / "model.safetensors")
    assert torch.equal(image_of(configs / "model.safetensors"), expected)
    alone = configs.parent / "my model.ckpt"
    torch.save({"state_dict": weights}, alone)
    with pytest.raises(UsageError, match="needs its family's configs"):
        image_of(alone)
    hub.models["stable-diffusion-v1-5/stable-diffusion-v1-5"] = sd
    assert torch.equal(image_of(alone), expected)
    assert not any(file.endswith(".safetensors") for file in hub.fetched)
    with hub.unreachable():
        assert torch.equal(image_of(alone), expected) and not hub.refused


@pytest.mark.parametrize("missing", ["cond_stage_model", "first_stage_model", "middle_block.2"])
def test_a_single_file_that_lacks_weights_is_refused(weights, configs, missing):
    file = configs / "model.safetensors"
    save_file({name: weight for name, weight in weights.items() if missing not in name}, file)
    with pytest.raises(UsageError, match="lacks"):
        image_of(file)


def test_files_that_would_be_misread_are_refused(weights, configs, tmp_path, hub):
    def refused(file, message, **options):
        with pytest.raises(UsageError, match=message):
            image_of(file, **options)

    file = tmp_path / "model.safetensors"
    refused(file, "No model at")
    save_file({"lora_unet_layer.alpha": torch.ones(1)}, file)
    refused(file, "set lora to it")
    refused(file, "no variants", variant="fp16")
    file.write_bytes(file.read_bytes()[:20])
    refused(file, "Cannot load")
    refused(configs / "model_index.json", "not a .safetensors")
    save_file(weights | {"v_pred": torch.ones(1)}, configs / file.name)
    diffusers.DDIMScheduler().save_pretrained(configs / "scheduler")
    refused(configs / file.name, "predicts velocity")


@pytest.mark.parametrize("style", ["diffusers", "kohya"])
@pytest.mark.parametrize(
    ("part", "layer"),
    [
        ("unet", "mid_block.attentions.0.transformer_blocks.0.attn2.to_v"),
        ("text_encoder", "text_model.encoder.layers.0.self_attn.out_proj"),
    ],
)
def test_a_lora_adds_its_scaled_product_to_the_weights(sd, tmp_path, hub, style, part, layer):
    pytest.importorskip("peft")
    down, up = torch.randn(2, 2, 8, generator=torch.Generator().manual_seed(0))
    up = up.T.contiguous()
    if style == "kohya":
        name = f"lora_{part.replace('text_encoder', 'te')}_{layer.replace('.', '_')}"
        lora = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": 2 * up}
        lora[f"{name}.alpha"] = torch.tensor(1.0)  # Half the rank, which halves the product.
    else:
        lora = {f"{part}.{layer}.lora_A.weight": down, f"{part}.{layer}.lora_B.weight": up}
    save_file(lora, tmp_path / "style.safetensors")
    pipeline = stock(sd)
    for name, module in getattr(pipeline, part).named_modules():
        if name.endswith(layer.removeprefix("text_model.")):
            module.weight.data += 0.7 * up @ down
    pipeline.save_pretrained(tmp_path / "merged")
    expected = image_of(tmp_path / "merged")
    assert (expected - image_of(sd)).abs().max() > 1e-3
    shutil.rmtree(tmp_path / "merged")
    hub.models["some/lora"] = tmp_path
    source = "some/lora" if style == "kohya" else tmp_path / "style.safetensors"
    torch.testing.assert_close(image_of(sd, lora=source, lora_scale=0.7), expected)


@pytest.mark.parametrize("saver", ["diffusers", "peft"])
def test_a_lora_that_was_saved_from_the_denoiser_alone_keeps_its_strength(sd, tmp_path, hub, saver):
    peft = pytest.importorskip("peft")
    pipeline = stock(sd)
    config = peft.LoraConfig(r=2, lora_alpha=16, target_modules=["to_v"], init_lora_weights=False)
    if saver == "peft":
        peft.get_peft_model(pipeline.unet, config).save_pretrained(tmp_path)
    else:
        pipeline.unet.add_adapter(config)
        pipeline.unet.save_lora_adapter(tmp_path)
    expected = tiny.images_of(pipeline, "a", generator=tiny.generators([0]), num_inference_steps=2)
    assert (expected - image_of(sd)).abs().max() > 0.01
    hub.models["some/lora"] = tmp_path
    for lora in (tmp_path, "some/lora"):
        torch.testing.assert_close(image_of(sd, lora=lora), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("style", ["kohya", "pickle"])
def test_each_layer_of_a_lora_has_its_own_strength(sd, tmp_path, style):
    pytest.importorskip("peft")
    torch.manual_seed(0)
    pipeline, lora = stock(sd), {}
    block = "mid_block.attentions.0.transformer_blocks.0"
    for name, rank, alpha in (("attn1.to_v", 2, 1), ("attn2.to_v", 3, 6), ("attn2.to_q", 4, 1)):
        path = f"{block}.{name}"
        weight = pipeline.unet.get_submodule(path).weight
        down, up = torch.randn(rank, weight.shape[1]), torch.randn(len(weight), rank)
        if style == "kohya":
            key = "lora_unet_" + path.replace(".", "_")
            lora |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up * rank / alpha}
            lora[f"{key}.alpha"] = torch.tensor(float(alpha))
        else:
            lora |= {f"unet.{path}.lora_A.weight": down, f"unet.{path}.lora_B.weight": up}
        weight.data += up @ down
    if style == "kohya":
        save_file(lora, tmp_path / "style.safetensors")
    else:
        torch.save(lora, tmp_path / "pytorch_lora_weights.bin")
    expected = tiny.images_of(pipeline, "a", generator=tiny.generators([0]), num_inference_steps=2)
    assert (expected - image_of(sd)).abs().max() > 0.01
    torch.testing.assert_close(image_of(sd, lora=tmp_path), expected, atol=1e-4, rtol=0)


def test_a_lora_that_cannot_be_applied_is_refused(sd, tmp_path, hub):
    pytest.importorskip("peft")

    def refused(message, **options):
        with pytest.raises(UsageError, match=message):
            image_of(sd, **options)

    refused("Set lora too", lora_scale=0.5)
    refused("must be a number", lora="a", lora_scale="half")
    refused("No LoRA at", lora=tmp_path / "absent.safetensors")
    refused("For a cached LoRA", lora="owner/name")
    refused("holds 0", lora=tmp_path)
    for name, layer in (
        ("flux", "transformer.x_embedder"),
        ("wide", "unet.time_embedding.linear_1"),
    ):
        file = tmp_path / f"{name}.safetensors"
        save_file({f"{layer}.lora_{side}.weight": torch.ones(3, 3) for side in "AB"}, file)
        refused("does not fit", lora=file)
    refused("holds 2", lora=tmp_path)
    layers = [f"unet.mid_block.attentions.{n}.transformer_blocks.0.attn1.to_q" for n in (0, 7)]
    half = {f"{layer}.lora_{side}.weight": torch.ones(8, 8) for layer in layers for side in "AB"}
    save_file(half, file)
    refused("only 1 of its 2 layers", lora=file)
    torch.save({"code": print}, file := tmp_path / "code.bin")
    refused("Cannot load the LoRA", lora=file)
