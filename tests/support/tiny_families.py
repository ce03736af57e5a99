"""A tiny pipeline with random weights for each text-to-image family."""

import inspect

import diffusers as d
import tokenizers
import torch
import transformers as t

WORDS = {word: n for n, word in enumerate(["<pad>", "<end>", "a", "red", "barn", "blur"])}
SIZES = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
TEXT = dict(SIZES, vocab_size=len(WORDS), bos_token_id=0, eos_token_id=1, pad_token_id=0)
HEADS = dict(attention_head_dim=8, num_attention_heads=1)
PACKED = dict(HEADS, in_channels=16, num_layers=1, joint_attention_dim=8)
ROPE = dict(PACKED, num_single_layers=1, axes_dims_rope=(2, 2, 4))
flow = d.FlowMatchEulerDiscreteScheduler


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <end>", special_tokens=[("<end>", 1)]
    )
    return t.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<end>",
        model_max_length=8,
        chat_template="{{ messages[-1]['content'] }}",
    )


def clip(cls=t.CLIPTextModel):
    return cls(t.CLIPTextConfig(**TEXT, projection_dim=8))


def t5(cls=t.T5EncoderModel):
    sizes = dict(d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    return cls(cls.config_class(vocab_size=len(WORDS), **sizes))


def llm(cls, layers=2, **options):
    sizes = dict(TEXT, num_hidden_layers=layers, num_key_value_heads=2, head_dim=4, **options)
    return cls(cls.config_class(**sizes, initializer_range=0.5))


def vae(cls=d.AutoencoderKL, **options):
    return cls(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
        **{"latent_channels": 4, "block_out_channels": (8, 8), **options},
    )


def movq():
    return vae(d.VQModel, norm_type="spatial", vq_embed_dim=4, block_out_channels=(32, 32))


def unet(**options):
    return d.UNet2DConditionModel(
        **{"sample_size": 8, "cross_attention_dim": 8, **options},
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        attention_head_dim=2,
        norm_num_groups=4,
    )


def ddim(**options):
    return d.DDIMScheduler(
        **{"prediction_type": "v_prediction", "clip_sample": False, "steps_offset": 1, **options}
    )


def assemble(cls, **parts):
    """`cls` with these parts, a tokenizer for each text encoder, and nothing else."""
    for name, argument in inspect.signature(cls).parameters.items():
        if "tokenizer" in name and parts.get(name.replace("tokenizer", "text_encoder")):
            parts[name] = tokenizer()
        elif name == "requires_safety_checker":
            parts[name] = False
        elif argument.default is argument.empty:
            usual = {"vae": lambda: vae(shift_factor=0.1), "scheduler": flow}
            parts.setdefault(name, usual.get(name, lambda: None)())
    return cls(**parts)


def sd(cls=d.StableDiffusionPipeline, scheduler=None, **options):
    return assemble(cls, text_encoder=clip(), unet=unet(**options), scheduler=scheduler or ddim())


def sdxl(cls=d.StableDiffusionXLPipeline, scheduler=None):
    added = dict(addition_time_embed_dim=2, projection_class_embeddings_input_dim=20)
    return assemble(
        cls,
        text_encoder=clip(),
        text_encoder_2=clip(t.CLIPTextModelWithProjection),
        unet=unet(cross_attention_dim=16, addition_embed_type="text_time", **added),
        scheduler=scheduler or d.EulerAncestralDiscreteScheduler(prediction_type="v_prediction"),
    )


def sd3():
    sizes = dict(caption_projection_dim=8, pooled_projection_dim=16, out_channels=4, sample_size=8)
    sizes.update(PACKED, in_channels=4, joint_attention_dim=16)
    return assemble(
        d.StableDiffusion3Pipeline,
        text_encoder=clip(t.CLIPTextModelWithProjection),
        text_encoder_2=clip(t.CLIPTextModelWithProjection),
        transformer=d.SD3Transformer2DModel(**sizes),
    )


def deepfloyd(checker=None, **parts):
    return assemble(
        d.IFPipeline,
        text_encoder=t5(),
        unet=unet(in_channels=3, out_channels=6),
        scheduler=d.DDPMScheduler(prediction_type="sample", variance_type="learned_range"),
        safety_checker=checker,
        **parts,
    )


def flux(cls=d.FluxPipeline, embeds=True):
    network = d.FluxTransformer2DModel(**ROPE, pooled_projection_dim=8, guidance_embeds=embeds)
    return assemble(cls, text_encoder=clip(), text_encoder_2=t5(), transformer=network)


def klein(cls=d.Flux2KleinPipeline, **options):
    sizes = dict(ROPE, joint_attention_dim=24, axes_dims_rope=(2, 2, 2, 2), guidance_embeds=False)
    return assemble(
        cls,
        text_encoder=llm(t.Qwen3ForCausalLM, layers=27),
        transformer=d.Flux2Transformer2DModel(**sizes),
        vae=vae(d.AutoencoderKLFlux2),
        **options,
    )


def flux2():
    sizes = dict(ROPE, joint_attention_dim=24, axes_dims_rope=(2, 2, 2, 2))
    text = dict(TEXT, num_hidden_layers=30, num_key_value_heads=2, head_dim=4, model_type="mistral")
    config = t.Mistral3Config(text_config=text, vision_config=dict(SIZES, model_type="pixtral"))
    words = tokenizer()
    words.chat_template = "{{ messages[-1]['content'][0]['text'] }}"
    return d.Flux2Pipeline(
        scheduler=flow(),
        vae=vae(d.AutoencoderKLFlux2),
        text_encoder=t.Mistral3ForConditionalGeneration(config),
        tokenizer=words,
        transformer=d.Flux2Transformer2DModel(**sizes),
    )


def qwen_vl():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "rope_theta": 1e4}
    text = dict(TEXT, num_hidden_layers=3, num_key_value_heads=2)
    config = t.Qwen2_5_VLConfig(
        text_config=dict(text, rope_scaling=rope, initializer_range=0.5),
        vision_config=dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2),
    )
    config.vision_config.out_hidden_size = 8
    return t.Qwen2_5_VLForConditionalGeneration(config)


def qwen3_vl(cls, layers):
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "rope_theta": 1e4}
    text = dict(TEXT, num_hidden_layers=layers, num_key_value_heads=2, head_dim=4)
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=8)
    return cls(
        t.Qwen3VLConfig(
            text_config=dict(text, rope_scaling=rope, initializer_range=0.5),
            vision_config=dict(vision, deepstack_visual_indexes=[], num_position_embeddings=4),
        )
    )


def video_vae(cls=d.AutoencoderKLQwenImage, levels=2):
    sizes = dict(base_dim=4, z_dim=4, dim_mult=[1] * levels, num_res_blocks=1)
    statistics = dict(latents_mean=[0.1] * 4, latents_std=[2.0] * 4)
    return cls(**sizes, **statistics, temperal_downsample=[False] * (levels - 1))


def qwen():
    network = d.QwenImageTransformer2DModel(**PACKED, out_channels=4, axes_dims_rope=(2, 2, 4))
    return _with(d.QwenImagePipeline, qwen_vl(), network, vae=video_vae())


def krea():
    sizes = dict(HEADS, in_channels=16, num_layers=1, num_key_value_heads=1, intermediate_size=8)
    sizes.update(text_hidden_dim=8, num_text_layers=1, text_intermediate_size=8)
    sizes.update(text_num_attention_heads=1, text_num_key_value_heads=1, axes_dims_rope=(2, 2, 4))
    network = d.Krea2Transformer2DModel(
        **sizes, num_layerwise_text_blocks=1, num_refiner_text_blocks=1
    )
    encoder = qwen3_vl(t.Qwen3VLModel, 1)
    return _with(d.Krea2Pipeline, encoder, network, vae=video_vae(), text_encoder_select_layers=[1])


def nucleus():
    network = d.NucleusMoEImageTransformer2DModel(
        **PACKED, out_channels=4, axes_dims_rope=(2, 2, 4), moe_enabled=False
    )
    words = tokenizer()
    words.chat_template = "{{ messages[-1]['content'][0]['text'] }}"
    encoder = qwen3_vl(t.Qwen3VLForConditionalGeneration, 8)
    return _with(d.NucleusMoEImagePipeline, encoder, network, vae=video_vae(), processor=words)


def ideogram():
    sizes = dict(HEADS, in_channels=16, num_layers=1, intermediate_size=8, adaln_dim=8)
    sizes.update(llm_features_dim=13 * 8, mrope_section=(2, 1, 1))
    guided, free = (d.Ideogram4Transformer2DModel(**sizes) for _ in range(2))
    parts = dict(unconditional_transformer=free, vae=vae(d.AutoencoderKLFlux2))
    pipeline = _with(d.Ideogram4Pipeline, qwen3_vl(t.Qwen3VLModel, 36), guided, **parts)
    pipeline.tokenizer.chat_template = "{{ messages[-1]['content'][0]['text'] }}"
    return pipeline


def ernie():
    sizes = dict(hidden_size=8, num_attention_heads=1, num_layers=1, ffn_hidden_size=8)
    network = d.ErnieImageTransformer2DModel(
        **sizes, in_channels=16, out_channels=16, text_in_dim=8, rope_axes_dim=(2, 2, 4)
    )
    return _with(d.ErnieImagePipeline, llm(t.MistralModel), network, vae=vae(d.AutoencoderKLFlux2))


def longcat():
    network = d.LongCatImageTransformer2DModel(**ROPE | {"in_channels": 64})
    decoder = vae(latent_channels=16, shift_factor=0.1)
    return _with(d.LongCatImagePipeline, qwen_vl(), network, vae=decoder)


def hunyuan_image(**options):
    sizes = dict(HEADS, in_channels=4, out_channels=4, num_layers=1, num_single_layers=1)
    sizes.update(num_refiner_layers=1, text_embed_dim=8, text_embed_2_dim=8, rope_axes_dim=(4, 4))
    decoder = d.AutoencoderKLHunyuanImage(3, 3, 4, (32, 32), 1, 2, 16, scaling_factor=0.5)
    return _with(
        d.HunyuanImagePipeline,
        qwen_vl(),
        d.HunyuanImageTransformer2DModel(**sizes, guidance_embeds=not options),
        text_encoder_2=t5(),
        vae=decoder,
        **options,
    )


def hidream():
    sizes = dict(HEADS, patch_size=2, in_channels=4, num_layers=1, num_single_layers=1)
    sizes.update(caption_channels=[8, 8], text_emb_dim=16, axes_dims_rope=(4, 2, 2))
    return _with(
        d.HiDreamImagePipeline,
        clip(t.CLIPTextModelWithProjection),
        d.HiDreamImageTransformer2DModel(**sizes, max_resolution=(8, 8), llama_layers=(0, 1)),
        text_encoder_2=clip(t.CLIPTextModelWithProjection),
        text_encoder_3=t5(),
        text_encoder_4=llm(t.LlamaForCausalLM),
    )


def omnigen():
    sizes = dict(hidden_size=8, num_attention_heads=1, num_key_value_heads=1, intermediate_size=8)
    sizes.update(num_layers=1, pad_token_id=0, vocab_size=len(WORDS), pos_embed_max_size=8)
    rope = {"long_factor": [1] * 4, "short_factor": [1] * 4}
    network = d.OmniGenTransformer2DModel(**sizes, rope_scaling=rope)
    return d.OmniGenPipeline(network, flow(invert_sigmas=True), wide_vae(), tokenizer())


def cascade():
    def stage(**options):
        return d.StableCascadeUNet(
            conditioning_dim=8,
            block_out_channels=(8,),
            num_attention_heads=(1,),
            down_num_layers_per_block=(1,),
            up_num_layers_per_block=(1,),
            down_blocks_repeat_mappers=(1,),
            up_blocks_repeat_mappers=(1,),
            block_types_per_layer=(("SDCascadeResBlock", "SDCascadeAttnBlock"),),
            clip_text_pooled_in_channels=8,
            dropout=(0.0,),
            **options,
        )

    from diffusers.pipelines.deprecated.wuerstchen import PaellaVQModel

    return assemble(
        d.StableCascadeCombinedPipeline,
        text_encoder=clip(t.CLIPTextModelWithProjection),
        decoder=stage(in_channels=4, out_channels=4, effnet_in_channels=16),
        scheduler=d.DDPMWuerstchenScheduler(),
        vqgan=PaellaVQModel(bottleneck_blocks=1, embed_dim=8, num_vq_embeddings=2),
        prior_prior=stage(clip_text_in_channels=8, clip_image_in_channels=8),
        prior_text_encoder=clip(t.CLIPTextModelWithProjection),
        prior_scheduler=d.DDPMWuerstchenScheduler(),
    )


def unclip():
    from diffusers.pipelines.stable_diffusion import StableUnCLIPImageNormalizer

    return assemble(
        d.StableUnCLIPPipeline,
        prior=prior(),
        prior_text_encoder=clip(t.CLIPTextModelWithProjection),
        prior_scheduler=d.DDPMScheduler(prediction_type="sample"),
        image_normalizer=StableUnCLIPImageNormalizer(embedding_dim=8),
        image_noising_scheduler=d.DDPMScheduler(),
        text_encoder=clip(),
        unet=unet(class_embed_type="projection", projection_class_embeddings_input_dim=16),
        scheduler=ddim(),
    )


def prior():
    model = d.PriorTransformer(**HEADS, num_layers=1, embedding_dim=8, num_embeddings=8)
    torch.nn.init.ones_(model.clip_std)
    return model


def z_image(cls=d.ZImagePipeline):
    sizes = dict(in_channels=4, dim=16, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2)
    network = d.ZImageTransformer2DModel(**sizes, cap_feat_dim=8, axes_dims=[2, 2, 4])
    return _with(cls, llm(t.Qwen3Model), network)


def pixart(cls):
    network = d.PixArtTransformer2DModel(
        **HEADS, num_layers=1, sample_size=32, cross_attention_dim=8, caption_channels=8
    )
    return assemble(cls, text_encoder=t5(), transformer=network, scheduler=ddim(), vae=wide_vae())


def wide_vae():
    """Eight pixels to a latent, which keeps the pipelines that draw at a trained size quick."""
    return d.AutoencoderKL(
        block_out_channels=(4,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=2,
        mid_block_add_attention=False,
    )


def sana(cls=d.SanaPipeline, scheduler=None, **options):
    sizes = dict(HEADS, in_channels=4, out_channels=4, num_layers=1, caption_channels=8)
    sizes.update(num_cross_attention_heads=1, cross_attention_head_dim=8, cross_attention_dim=8)
    levels = dict(block_out_channels=(4,) * 4, layers_per_block=(1,) * 4, qkv_multiscales=((),) * 4)
    decoder = {f"{side}coder_{k}": v for side in ("en", "de") for k, v in levels.items()}
    flowing = dict(prediction_type="flow_prediction", use_flow_sigmas=True)
    return assemble(
        cls,
        text_encoder=llm(t.Gemma2Model),
        transformer=d.SanaTransformer2DModel(**sizes, **options),
        vae=d.AutoencoderDC(latent_channels=4, upsample_block_type="interpolate", **decoder),
        scheduler=scheduler or d.DPMSolverMultistepScheduler(**flowing),
    )


def hunyuan():
    sizes = dict(HEADS, in_channels=4, patch_size=2, sample_size=8, hidden_size=8, num_layers=2)
    sizes.update(cross_attention_dim=8, cross_attention_dim_t5=8, pooled_projection_dim=8)
    return assemble(
        d.HunyuanDiTPipeline,
        text_encoder=t.BertModel(t.BertConfig(**TEXT)),
        text_encoder_2=t5(),
        transformer=d.HunyuanDiT2DModel(**sizes),
        scheduler=d.DDPMScheduler(prediction_type="v_prediction"),
        vae=wide_vae(),
    )


def kandinsky22():
    vision = t.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4, projection_dim=8)
    image = dict(addition_embed_type="image", encoder_hid_dim_type="image_proj", encoder_hid_dim=8)
    return assemble(
        d.KandinskyV22CombinedPipeline,
        unet=unet(out_channels=8, **image),
        scheduler=ddim(),
        movq=movq(),
        prior_prior=prior(),
        prior_image_encoder=t.CLIPVisionModelWithProjection(vision),
        prior_text_encoder=clip(t.CLIPTextModelWithProjection),
        prior_scheduler=d.UnCLIPScheduler(prediction_type="sample"),
        prior_image_processor=t.CLIPImageProcessor(size=8, crop_size=8),
    )


def kandinsky3():
    sizes = dict(time_embedding_dim=4, groups=2, attention_head_dim=4, layers_per_block=2)
    sizes.update(block_out_channels=(32, 64), cross_attention_dim=8, encoder_hid_dim=8)
    return assemble(
        d.Kandinsky3Pipeline,
        text_encoder=t5(),
        unet=d.Kandinsky3UNet(**sizes),
        scheduler=d.DDPMScheduler(prediction_type="v_prediction"),
        movq=d.VQModel(
            block_out_channels=(4,) * 4,
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            norm_num_groups=2,
            latent_channels=4,
        ),
    )


def ldm():
    return d.LDMTextToImagePipeline(wide_vae(), clip(), tokenizer(), unet(), ddim())


def _cogview(cls):
    sizes = dict(in_channels=4, out_channels=4, num_layers=1, text_embed_dim=8, sample_size=8)
    return cls(**HEADS, **sizes, time_embed_dim=8, condition_dim=2)


def _lumina(cls, **options):
    return cls(
        **options,
        hidden_size=24,
        num_layers=1,
        num_attention_heads=2,
        num_kv_heads=1,
        in_channels=4,
    )


def _prx(**options):
    sizes = dict(context_in_dim=8, hidden_size=8, num_heads=1, depth=1, axes_dim=[4, 4])
    return d.PRXTransformer2DModel(**sizes, **options)


def _with(cls, encoder, transformer, **parts):
    return assemble(cls, text_encoder=encoder, transformer=transformer, **parts)


FAMILIES = {
    "sd": sd,
    "sd_pag": lambda: sd(d.StableDiffusionPAGPipeline),
    "lcm": lambda: sd(
        d.LatentConsistencyModelPipeline,
        d.LCMScheduler(prediction_type="v_prediction"),
        time_cond_proj_dim=8,
    ),
    "sdxl": sdxl,
    "sdxl_pag": lambda: sdxl(d.StableDiffusionXLPAGPipeline),
    "sd3": sd3,
    "deepfloyd": deepfloyd,
    "ldm": ldm,
    "kandinsky22": kandinsky22,
    "kandinsky3": kandinsky3,
    "flux": flux,
    "schnell": lambda: flux(embeds=False),
    "kontext": lambda: flux(d.FluxKontextPipeline),
    "flux2": flux2,
    "klein": klein,
    "qwen": qwen,
    "pixart_alpha": lambda: pixart(d.PixArtAlphaPipeline),
    "pixart_sigma": lambda: pixart(d.PixArtSigmaPipeline),
    "sana": sana,
    "sana_sprint": lambda: sana(d.SanaSprintPipeline, d.SCMScheduler(), guidance_embeds=True),
    "hunyuan_dit": hunyuan,
    "chroma": lambda: _with(
        d.ChromaPipeline,
        t5(),
        d.ChromaTransformer2DModel(**ROPE, approximator_hidden_dim=8, approximator_layers=1),
    ),
    "ovis": lambda: _with(
        d.OvisImagePipeline,
        llm(t.Qwen3Model),
        d.OvisImageTransformer2DModel(**ROPE, out_channels=16),
    ),
    "auraflow": lambda: _with(
        d.AuraFlowPipeline,
        t5(t.UMT5EncoderModel),
        d.AuraFlowTransformer2DModel(
            **HEADS,
            num_mmdit_layers=1,
            num_single_dit_layers=1,
            joint_attention_dim=8,
            caption_projection_dim=8,
        ),
    ),
    "cogview3": lambda: _with(
        d.CogView3PlusPipeline,
        t5(),
        _cogview(d.CogView3PlusTransformer2DModel),
        scheduler=d.CogVideoXDDIMScheduler(prediction_type="v_prediction"),
    ),
    "cogview4": lambda: _with(
        d.CogView4Pipeline, llm(t.GlmModel), _cogview(d.CogView4Transformer2DModel)
    ),
    "lumina": lambda: _with(
        d.LuminaPipeline,
        llm(t.GemmaModel),
        _lumina(d.LuminaNextDiT2DModel, cross_attention_dim=8),
        vae=wide_vae(),
    ),
    "lumina2": lambda: _with(
        d.Lumina2Pipeline,
        llm(t.Gemma2Model),
        _lumina(d.Lumina2Transformer2DModel, cap_feat_dim=8, axes_dim_rope=(4, 4, 4)),
        vae=wide_shifted_vae(),
    ),
    "z_image": z_image,
    "z_image_omni": lambda: z_image(d.ZImageOmniPipeline),
    "klein_kv": lambda: klein(d.Flux2KleinKVPipeline),
    "krea": krea,
    "nucleus": nucleus,
    "ideogram": ideogram,
    "ernie": ernie,
    "longcat": longcat,
    "hunyuan_image": hunyuan_image,
    "hidream": hidream,
    "omnigen": omnigen,
    "cascade": cascade,
    "unclip": unclip,
    "bria": lambda: _with(d.BriaPipeline, t5(), d.BriaTransformer2DModel(**ROPE)),
    "fibo": lambda: _with(
        d.BriaFiboPipeline,
        llm(t.SmolLM3ForCausalLM, vocab_size=128_001),
        d.BriaFiboTransformer2DModel(
            **ROPE | {"in_channels": 4, "joint_attention_dim": 16}, text_encoder_dim=8
        ),
        vae=video_vae(d.AutoencoderKLWan, levels=5),
    ),
    "prx": lambda: _with(d.PRXPipeline, t5(), _prx(in_channels=4), vae=wide_shifted_vae()),
    "prx_pixel": lambda: _with(
        d.PRXPixelPipeline,
        llm(t.Qwen3Model),
        _prx(in_channels=3, patch_size=16),
    ),
}


def wide_shifted_vae():
    decoder = wide_vae()
    decoder.register_to_config(shift_factor=0.1)
    return decoder


def build(family):
    """The family's pipeline. Weights that start as zeros or garbage are drawn, so all count."""
    torch.manual_seed(0)
    pipeline = FAMILIES[family]()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            for name, weight in part.eval().named_parameters():
                if not weight.any() or name.endswith("pad_token"):
                    torch.nn.init.normal_(weight, std=0.2)
    if family == "ovis":
        pipeline.user_prompt_begin_id = 0  # Our tokenizer makes fewer tokens of its preamble.
    if family == "hidream":
        pipeline.default_sample_size = 8  # It draws at no other size.
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
