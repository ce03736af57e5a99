"""`encode` with its defaults, against each architecture's own processor and forward pass."""

import numpy as np
import pytest
import torch
import transformers as t
from PIL import Image
from test_encode_text import Table, close, encoded
from tiny_transformers import words
from toy_producers import first

from gensocket._base.errors import UsageError
from gensocket.producers.encode import Encode

BODY = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
TOKENS = dict(vocab_size=11, pad_token_id=10, bos_token_id=8, eos_token_id=9)
TEXT = BODY | TOKENS | dict(max_position_embeddings=32, initializer_range=0.3)
LLM = TEXT | dict(num_key_value_heads=2, head_dim=8)
BART = TOKENS | dict(d_model=16, init_std=0.3, decoder_start_token_id=9)
BART |= {f"{a}coder_{b}": 2 for a in ("en", "de") for b in ("layers", "attention_heads", "ffn_dim")}
VIT = BODY | dict(image_size=32, patch_size=8, initializer_range=0.3)
BOTH = dict(text_config=TEXT, vision_config=VIT)
STAGES = dict(hidden_sizes=[8, 8], depths=[1, 1])
SWIN = dict(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=4)

TEXT_MODELS = {
    "AlbertForSequenceClassification": TEXT,
    "BartForSequenceClassification": BART,
    "BertForMaskedLM": TEXT,
    "BloomForCausalLM": TOKENS | dict(hidden_size=16, n_layer=1, n_head=2),
    "CLIPModel": BOTH,
    "CLIPTextModel": TEXT,
    "CLIPTextModelWithProjection": TEXT,
    "ConvBertForMaskedLM": TEXT | dict(embedding_size=16),
    "DebertaV2ForSequenceClassification": TEXT,
    "DistilBertForTokenClassification": TEXT | dict(hidden_dim=16),
    "DPRQuestionEncoder": TEXT,
    "ElectraForPreTraining": TEXT,
    "FNetModel": TEXT,
    "FunnelForSequenceClassification": TOKENS | dict(d_model=16, d_inner=16, block_sizes=[1, 1]),
    "Gemma2ForCausalLM": LLM,
    "GPT2ForSequenceClassification": TEXT | dict(pad_token_id=3),
    "GPTNeoXForCausalLM": TEXT,
    "LlamaForSequenceClassification": LLM | dict(pad_token_id=None, num_labels=1),
    "MambaForCausalLM": TEXT,
    "MobileBertModel": TEXT | dict(initializer_range=0.1),
    "ModernBertForSequenceClassification": TEXT | dict(cls_token_id=8, sep_token_id=9),
    "MPNetModel": TEXT,
    "NystromformerModel": TEXT,
    "Qwen3ForCausalLM": LLM,
    "RobertaForSequenceClassification": TEXT,
    "SiglipModel": BOTH,
    "SiglipTextModel": TEXT,
    "T5EncoderModel": TOKENS | dict(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2),
    "XLNetForSequenceClassification": TOKENS | dict(d_model=16, d_inner=16, n_layer=1, n_head=2),
}

SQUARE = dict(size={"height": 32, "width": 32})
CROP = dict(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32})
MOBILE = dict(hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7, num_attention_heads=2)
EFFICIENT = dict(width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128, image_size=32)
EFFICIENT |= dict(initializer_range=0.5)
IMAGE_MODELS = {
    "BeitForImageClassification": (VIT, "Beit", SQUARE),
    "CLIPModel": (BOTH, "CLIP", CROP),
    "CLIPVisionModelWithProjection": (VIT, "CLIP", CROP),
    "ConvNextForImageClassification": (STAGES | dict(num_stages=2), "ConvNext", dict(size=32)),
    "DeiTForImageClassificationWithTeacher": (VIT, "DeiT", CROP | dict(size=36)),
    "Dinov2Model": (VIT, "Bit", CROP),
    "EfficientNetForImageClassification": (EFFICIENT, "EfficientNet", SQUARE),
    "IJepaModel": (VIT, "ViT", SQUARE),
    "MobileNetV2ForImageClassification": (dict(depth_multiplier=0.1), "MobileNetV2", CROP),
    "MobileViTForImageClassification": (MOBILE | dict(initializer_range=0.2), "MobileViT", CROP),
    "ResNetForImageClassification": (STAGES | dict(embedding_size=8), "ConvNext", dict(size=32)),
    "SiglipModel": (BOTH, "Siglip", SQUARE),
    "Siglip2Model": (BOTH, "Siglip2", dict(patch_size=8, max_num_patches=16)),
    "SwinForImageClassification": (SWIN, "ViT", SQUARE),
    "ViTForImageClassification": (VIT, "ViT", SQUARE),
    "ViTMAEModel": (VIT, "ViT", SQUARE),
}

TEXTS = ["a b c d e f g a b c", "f g e d", "c c a b d e f"]
BYTES = torch.randint(128, (2, 3, 40, 56), generator=torch.Generator().manual_seed(0)).byte()
BYTES[:, 0] += 100


def saved(name, options, processor, folder):
    torch.manual_seed(0)
    kind = getattr(t, name)
    model = kind(kind.config_class(**options)).eval().requires_grad_(False)
    for part in (model, processor):
        part.save_pretrained(folder)
    return model


def text_outputs(name, model, inputs):
    """What the library makes of one text, under the names of `encode`'s outputs."""
    if hasattr(model, "get_text_features"):
        return {"features": model.get_text_features(**inputs).pooler_output}
    if "TextModel" in name or name.startswith("DPR"):
        return {"features": model(**inputs)["text_embeds" if "With" in name else "pooler_output"]}
    outputs = {"logits": model(**inputs).logits} if "For" in name else {}
    body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    hidden = body(**inputs).last_hidden_state
    return outputs if name.startswith("Funnel") else outputs | {"features": hidden.mean(1)}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_text_has_its_own_output_alone_and_in_a_padded_batch(name, tmp_path):
    is_siglip = name.startswith("Siglip")
    others = [] if is_siglip else ["attention_mask"]
    others += ["token_type_ids"] if name.startswith(("XLNet", "Funnel")) else []
    tokenizer = words("<s> $A </s>:1", model_input_names=["input_ids", *others])
    model = saved(name, TEXT_MODELS[name], tokenizer, tmp_path)
    padding = {"padding": "max_length", "max_length": 32} if is_siglip else {}
    own = [text_outputs(name, model, tokenizer(s, return_tensors="pt", **padding)) for s in TEXTS]
    left = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    for output in own[0]:
        rows = [row[output][0] for row in own]
        source = [{"text": texts} for texts in (TEXTS, TEXTS[1:2])]
        together, alone = first(Encode(source=source, model=tmp_path, field="text", output=output))
        close(alone[output][0], rows[1])
        batches = [together] + ([] if is_siglip else [encoded(tmp_path, left, output=output)])
        for batch in batches:
            for at, expected in enumerate(rows):
                ours = batch[output][at]
                if output == "logits" and "Sequence" not in name:
                    ours = ours[batch["attention_mask"][at] == 1]
                close(ours, expected)


def test_in_half_precision_a_head_never_reads_the_padding(tmp_path):
    tokenizer = words("<s> $A </s>")
    model = saved("BertForSequenceClassification", TEXT, tokenizer, tmp_path)
    model.classifier.bias += 30  # Beside this, a wrong score looks like rounding.
    model.save_pretrained(tmp_path)
    model.bfloat16()
    expected = torch.cat([model(**tokenizer(s, return_tensors="pt")).logits for s in TEXTS])
    left = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    close(encoded(tmp_path, left, output="logits", dtype="bfloat16")["logits"], expected.float())


def test_what_padding_would_change_is_refused_where_it_cannot_be_undone(tmp_path):
    saved("SiglipModel", BOTH, words(), tmp_path / "siglip")
    with pytest.raises(UsageError, match="padded to 32 tokens"):
        encoded(tmp_path / "siglip", {"input_ids": torch.ones(1, 5).long()})
    name = "FunnelForSequenceClassification"
    saved(name, TEXT_MODELS[name], words(), tmp_path / "funnel")
    with pytest.raises(UsageError, match="do not line up"):
        encoded(tmp_path / "funnel", {"text": TEXTS}, "text", output="hidden")


def image_outputs(name, model, inputs):
    if "Classification" in name:
        return {"logits": model(**inputs).logits}
    if hasattr(model, "get_image_features"):
        return {"features": model.get_image_features(**inputs).pooler_output}
    if name == "ViTMAEModel":
        model.config.mask_ratio, inputs["noise"] = 0.0, torch.arange(16.0).expand(2, 16)
    output = model(**inputs)
    hidden = output.last_hidden_state
    own = {"IJepaModel": hidden.mean(1), "ViTMAEModel": hidden[:, 0]}
    pooled = own.get(name, output.get("image_embeds", output.get("pooler_output")))
    return {"features": pooled, "hidden": hidden}


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_an_image_has_its_own_output_alone_and_in_a_batch(name, tmp_path):
    options, family, settings = IMAGE_MODELS[name]
    processor = getattr(t, f"{family}ImageProcessor")(**settings)
    model = saved(name, options, processor, tmp_path)
    pictures = [Image.fromarray(one.permute(1, 2, 0).numpy()) for one in BYTES]
    inputs = dict(processor(pictures, return_tensors="pt"))
    for output, expected in image_outputs(name, model, inputs).items():
        source = [{"image": images} for images in (BYTES, BYTES / 255, BYTES[:1])]
        # Deep models with random weights have outputs of any size.
        scale = expected.abs().max()
        for batch in first(Encode(source=source, model=tmp_path, output=output)):
            close(batch[output] / scale, expected[: len(batch[output])] / scale)


def test_floats_keep_their_precision_and_resolution_takes_the_whole_image(tmp_path):
    processor = t.BitImageProcessor(**CROP)
    model = saved("Dinov2Model", VIT, processor, tmp_path)
    floats = torch.stack([BYTES[0] / 255, BYTES[1] / 256])
    features = encoded(tmp_path, {"image": floats}, "image")["features"]
    for at, (image, rescale) in enumerate([(BYTES[0], True), (floats[1], False)]):
        inputs = processor(image, do_rescale=rescale, return_tensors="pt")
        close(features[at], model(**inputs).pooler_output[0])
    square = BYTES[..., :40]
    inputs = processor(square, do_resize=False, do_center_crop=False, return_tensors="pt")
    whole = encoded(tmp_path, {"image": square}, "image", resolution=40)["features"]
    close(whole, model(**inputs).pooler_output)


def test_sound_goes_through_the_feature_extractor(tmp_path):
    sizes = dict(conv_dim=[8], conv_kernel=[10], conv_stride=[5], num_conv_pos_embedding_groups=2)
    extractor = t.Wav2Vec2FeatureExtractor()
    options = BODY | sizes | dict(feat_extract_norm="layer", conv_bias=True)
    model = saved("Wav2Vec2Model", options, extractor, tmp_path)
    waves = torch.rand(2, 200) / 10
    inputs = extractor(list(np.asarray(waves)), sampling_rate=16000, return_tensors="pt")
    expected = model(**inputs).last_hidden_state.mean(1)
    close(encoded(tmp_path, {"audio": waves}, "audio")["features"], expected)
    as_it_is = encoded(tmp_path, {"audio": waves}, {"input_values": "audio"})["features"]
    close(as_it_is, model(waves).last_hidden_state.mean(1))
    source = Table(audio=waves)
    source.info = lambda: {"sample_rate": 8000}
    with pytest.raises(UsageError, match="8000 samples a second"):
        first(Encode(source=source, model=tmp_path, field="audio"))


def test_a_short_clip_is_heard_without_its_padding(tmp_path):
    sizes = dict(conv_dim=[8], conv_kernel=[10], conv_stride=[5], num_conv_pos_embedding_groups=2)
    extractor = t.Wav2Vec2FeatureExtractor()
    model = saved("Wav2Vec2Model", BODY | sizes, extractor, tmp_path)
    weights = {name: one for name, one in model.state_dict().items() if "masked_spec" not in name}
    model.save_pretrained(tmp_path, state_dict=weights)  # As the published checkpoints are.
    length = torch.tensor([80, 200, 125])
    waves = torch.rand(3, 200) * (torch.arange(200) < length[:, None])
    source = Table(audio=waves, length=length)
    source.info = lambda: {"sample_rate": 16000}
    pooled = Encode(source=source, model=tmp_path, field="audio")
    [batch] = first(Encode(source=pooled, model=tmp_path, field="audio", output="hidden"))
    for row, end in enumerate(length):
        inputs = extractor(waves[row, :end].numpy(), sampling_rate=16000, return_tensors="pt")
        alone, is_real = model(**inputs).last_hidden_state[0], batch["attention_mask"][row] == 1
        close(batch["features"][row], alone.mean(0))
        close(batch["hidden"][row, is_real], alone)
        assert not batch["hidden"][row, ~is_real].any()


def test_a_clip_that_the_extractor_would_cut_is_refused(tmp_path):
    options = BART | dict(max_source_positions=50, num_mel_bins=8)
    saved("WhisperModel", options, t.WhisperFeatureExtractor(8, chunk_length=1), tmp_path)
    assert encoded(tmp_path, {"audio": torch.rand(2, 16000)}, "audio")["features"].shape == (2, 16)
    with pytest.raises(UsageError, match="cuts off a clip of 2 s"):
        encoded(tmp_path, {"audio": torch.rand(2, 32000)}, "audio")


def test_images_are_not_given_raw_to_a_model_that_takes_any_array(tmp_path):
    options = dict(d_model=8, d_latents=8, num_latents=2, num_self_attends_per_block=1)
    saved("PerceiverModel", options, t.PerceiverImageProcessor(), tmp_path)
    with pytest.raises(UsageError, match=r"set field={inputs: NAME}"):
        encoded(tmp_path, {"image": BYTES / 255}, "image")
