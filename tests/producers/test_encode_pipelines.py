"""`encode` with a pipeline's VAE and text encoders, against the pipeline's own code."""

import shutil

import diffusers
import pytest
import tiny_families
import tiny_pipelines
import torch
import transformers
from host_syncs import DEVICE, host_syncs
from local_hub import local_hub
from test_encode_text import Table, close, encoded
from toy_producers import column, first, running

from gensocket._base.errors import UsageError
from gensocket.producers.encode import Encode

BYTES = torch.randint(256, (3, 3, 8, 8), generator=torch.Generator().manual_seed(0)).byte()
PIXELS = BYTES / 127.5 - 1
CAPTIONS = {"caption": ["a red barn", "blur", ""]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def get(family):
        if family not in made:
            pipeline, folder = tiny_families.build(family), tmp_path_factory.mktemp(family)
            if family == "sdxl":
                pipeline.vae.register_to_config(latents_mean=[0.3, 0, 1, 2], latents_std=[2.0] * 4)
            pipeline.save_pretrained(folder)
            made[family] = folder, pipeline
        return made[family]

    return get


def latents(model, images=BYTES, **options):
    return encoded(model, {"image": images}, "image", output="latent", **options)["latent"]


def sampled(vae, pixels=PIXELS):
    """The VAE's own sample, with the noise that `encode` gives these samples."""
    posterior = vae.encode(pixels)[0]
    if torch.is_tensor(posterior):
        return posterior
    return posterior.mean + posterior.std * latents(lambda _: torch.randn(posterior.mean.shape))


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "sana"])
def test_the_pipeline_decodes_a_latent_to_what_the_vae_made(saved, family, monkeypatch):
    folder, pipeline = saved(family)
    latent, given = latents(folder), []
    decode = pipeline.vae.decode
    monkeypatch.setattr(pipeline.vae, "decode", lambda z, **k: given.append(z) or decode(z, **k))
    options = (
        {"use_resolution_binning": False, "height": 32, "width": 32} if family == "sana" else {}
    )
    pipeline(
        ["a"] * 3,
        num_inference_steps=1,
        callback_on_step_end=lambda *_: {"latents": latent},
        **options,
    )
    close(given[0], sampled(pipeline.vae))


def test_a_video_vae_and_one_with_patches():
    torch.manual_seed(0)
    vae = tiny_families.video_vae().eval()
    close(latents(vae), (sampled(vae, PIXELS[:, :, None])[:, :, 0] - 0.1) / 2)
    vae = tiny_families.vae(diffusers.AutoencoderKLFlux2).eval()
    vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(1, 2)
    close(latents(vae), vae.bn(diffusers.Flux2Pipeline._patchify_latents(sampled(vae))))


def test_a_vae_alone_with_floats_grey_images_and_only_a_variant(tmp_path):
    vae = tiny_families.vae(shift_factor=0.2, scaling_factor=3.0)
    vae.save_pretrained(tmp_path, variant="fp16")
    close(latents(tmp_path, BYTES / 255), (sampled(vae) - 0.2) * 3)
    grey = BYTES[:, :1]
    close(latents(tmp_path, grey), latents(tmp_path, grey.expand(-1, 3, -1, -1)))
    assert latents(tmp_path, resolution=4).shape == (3, 4, 2, 2)
    with pytest.raises(UsageError, match="normalises them itself"):
        latents(tmp_path, PIXELS)
    with pytest.raises(UsageError, match=r"is a VAE\. Set output=latent"):
        encoded(tmp_path, {"image": BYTES}, "image")


def test_latents_follow_the_sample_and_the_epoch(saved):
    def drawn(batch_size, **options):
        encode = Encode(
            source=Table(batch_size, image=BYTES), model=saved("sd")[0], output="latent"
        )
        return torch.tensor(column(first(encode, **options), "latent"))

    close(drawn(3), drawn(1))
    assert (drawn(3) - drawn(3, epoch=1)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "subfolder"), [("sd", None), ("pixart_sigma", None), ("flux", "text_encoder_2")]
)
def test_hidden_is_what_the_pipeline_gives_its_denoiser(saved, family, subfolder):
    folder, pipeline = saved(family)
    batch = encoded(folder, CAPTIONS, "caption", output="hidden", subfolder=subfolder)
    options = {} if family == "flux" else {"do_classifier_free_guidance": False}
    expected = pipeline.encode_prompt(
        CAPTIONS["caption"], device="cpu", num_images_per_prompt=1, **options
    )
    close(batch["hidden"], expected[0])
    assert list(batch) == ["caption", "index", "hidden", "attention_mask"]
    assert batch["attention_mask"].sum(1).tolist() == [4, 2, 1]


def test_one_of_several_text_encoders_must_be_named(saved):
    with pytest.raises(UsageError, match=r"several encoders.*subfolder=text_encoder"):
        encoded(saved("sdxl")[0], CAPTIONS, "caption", output="hidden")


def test_a_long_caption_is_cut_as_the_pipeline_cuts_it(saved, caplog):
    folder, pipeline = saved("sd")
    batch = encoded(folder, {"caption": ["red " * 20]}, "caption", output="hidden")
    assert "cut to the pipeline's 8" in caplog.text
    close(batch["hidden"], pipeline.encode_prompt("red " * 20, "cpu", 1, False)[0])


def test_a_model_of_images_and_text_reads_either(tmp_path):
    vision = dict(tiny_families.SIZES, image_size=8, patch_size=4)
    config = transformers.CLIPConfig(text_config=tiny_families.TEXT, vision_config=vision)
    model, tokenizer = transformers.CLIPModel(config).eval(), tiny_families.tokenizer()
    processor = transformers.CLIPImageProcessor(
        size=8, crop_size=8, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    for part in (model, tokenizer, processor):
        part.save_pretrained(tmp_path)
    tokens = tokenizer(CAPTIONS["caption"], padding=True, return_tensors="pt")
    expected = model.get_text_features(tokens.input_ids, tokens.attention_mask).pooler_output
    close(encoded(tmp_path, CAPTIONS, "caption")["features"], expected)
    layer = "vision_model.encoder.layers.0"
    batch = encoded(tmp_path, {"image": BYTES}, "image", output="hidden", layers=[layer])
    close(batch["hidden"], model.vision_model(PIXELS).last_hidden_state)
    close(batch[layer], batch["hidden"])


def test_any_other_part_runs_as_a_module(tmp_path):
    pipeline = tiny_pipelines.ddpm()
    pipeline.save_pretrained(tmp_path)
    batch = encoded(tmp_path, {"x": PIXELS}, ["x", "index"], subfolder="unet")
    close(batch["sample"], pipeline.unet(PIXELS, batch["index"]).sample)
    for options in ({"output": "latent"}, {"subfolder": "vae"}):
        with pytest.raises(UsageError, match=r"Set subfolder to one of \['scheduler', 'unet'\]"):
            encoded(tmp_path, {"image": BYTES}, "image", **options)


def test_only_the_part_is_downloaded_and_only_once(saved, tmp_path, monkeypatch):
    def encode():
        source = Table(image=BYTES, **CAPTIONS)
        source = Encode(source=source, model="some/pipeline", output="latent")
        both = Encode(source=source, model="some/pipeline", output="hidden", field="caption")
        [batch] = first(both)
        close(batch["latent"], latents(folder))
        close(batch["hidden"], encoded(folder, CAPTIONS, "caption", output="hidden")["hidden"])
        assert both.info()["encoders"]["hidden"]["revision"] == hub.commit

    folder = shutil.copytree(saved("sd")[0], tmp_path / "sd")
    saved("sd")[1].save_pretrained(folder, variant="fp16")
    with local_hub(tmp_path, monkeypatch) as hub:
        hub.models["some/pipeline"] = folder
        encode()
        with hub.unreachable():
            encode()
        parts = {"model_index.json", "vae", "text_encoder", "tokenizer"}
        assert {file.split("/")[0] for file in hub.fetched} == parts and not hub.refused
        assert len(set(hub.fetched)) == len(hub.fetched) and "fp16" not in str(hub.fetched)

        [plain] = tmp_path.glob("models--*/snapshots/*/vae/*.safetensors")
        plain.rename(plain.with_suffix(".fp16.safetensors"))
        latents("some/pipeline")
        assert plain.is_file(), "a cached variant stood in for the plain weights"


def test_a_batch_waits_only_a_few_times(saved):
    folder = saved("sd")[0]
    source = Encode(source=Table(image=BYTES / 255, **CAPTIONS), model=folder, output="latent")
    both = Encode(source=source, model=folder, output="hidden", field="caption")
    with host_syncs() as waits, running(both, device=DEVICE) as batches:
        waits.clear()
        batch = next(batches)
        assert waits.total() <= 4, waits
    assert batch["latent"].device == batch["hidden"].device == DEVICE
