"""Gemma 4: a tower built like its text model, or in the unified form no layers at all."""

from dataclasses import replace

from qiln.info import PictureInfo
from qiln.media.families.gemma4 import Settings
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import NormNames, WeightNames
from qiln.models.rope import as_floats, plain_frequencies, rope_key
from qiln.models.spec import BranchNorms, LayerSpec, ModelSpec, NormSpec, RopeSpec
from qiln.models.towers import parts as towers
from qiln.models.towers.spec import (
    AddPositions,
    Merge,
    Normalize,
    Project,
    Seeing,
    Standardize,
    Step,
    TowerSpec,
)

_ROOT, _EMBEDDER = "model.vision_tower", "model.embed_vision"
_NAMES = WeightNames(
    root=_ROOT,
    layers="encoder.layers",
    attention_norms=NormNames("input_layernorm", "post_attention_layernorm"),
    q="self_attn.q_proj.linear",
    k="self_attn.k_proj.linear",
    v="self_attn.v_proj.linear",
    out="self_attn.o_proj.linear",
    mlp_norms=NormNames("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    gate="mlp.gate_proj.linear",
    up="mlp.up_proj.linear",
    down="mlp.down_proj.linear",
)


def gemma4(config: Config, text: ModelSpec) -> Seeing:
    vision = _vision(config)
    vision.set_defaults(hidden_size=768, intermediate_size=3072, num_hidden_layers=16)
    vision.set_defaults(num_attention_heads=12, num_key_value_heads=12, head_dim=64)
    vision.set_defaults(hidden_act="gelu_pytorch_tanh", position_embedding_size=10240)
    vision.set_spellings(hidden_act=("hidden_activation",))
    settings = _settings(config, vision)
    places = vision.size("position_embedding_size", least=settings.tokens * settings.pool)
    # The tower begins with 2 * (value - 0.5).
    (mean, std), scaling = (settings.scaling.mean, settings.scaling.std), settings.scaling
    scaling = replace(
        scaling,
        mean=(mean[0] + std[0] / 2, mean[1] + std[1] / 2, mean[2] + std[2] / 2),
        std=(std[0] / 2, std[1] / 2, std[2] / 2),
    )
    settings = replace(settings, scaling=scaling, table_strides=(1, places), rotary=True)

    # The means are multiplied by sqrt(width), which would overflow float16. Before a norm, that
    # only changes the epsilon.
    width, norm = vision.size("hidden_size"), replace(parts.rms_norm(vision), gain=False)
    pooled: tuple[Step, ...] = (Normalize("", replace(norm, eps=norm.eps / width)),)
    if vision.flag("standardize"):
        standardize = Standardize(f"{_ROOT}.std_bias", f"{_ROOT}.std_scale", factor=width**0.5)
        pooled = standardize, Normalize("", norm)
    pictures, text = _in_text(config, settings, text)
    tower = TowerSpec(
        pictures=pictures,
        patch_width=3 * settings.patch**2,
        most_patches=settings.tokens * settings.pool**2,
        before=(
            Project(f"{_ROOT}.patch_embedder.input_proj", width, bias=False, exact=True),
            AddPositions(f"{_ROOT}.patch_embedder.position_embedding", (2, places), taps=2),
        ),
        layers=(_layer(vision),) * parts.layer_count(vision),
        names=replace(_NAMES, clamped=vision.flag("use_clipped_linears")),
        after=(Merge(settings.pool**2, "mean"), *pooled, _projection(text)),
        renames=((".position_embedding_table.", ".position_embedding.weight."),),
    )
    return Seeing(tower, text)


def gemma4_unified(config: Config, text: ModelSpec) -> Seeing:
    vision = _vision(config)
    vision.set_defaults(mm_embed_dim=3840, output_proj_dims=3840, mm_posemb_size=1120)
    settings, width = _settings(config, vision), vision.size("mm_embed_dim")
    settings = replace(settings, patch=settings.patch * settings.pool, pool=1)
    vision.require("output_proj_dims", width)
    places = vision.size("mm_posemb_size", least=settings.tokens)
    norm = NormSpec("layer", 1e-5, bias=True)
    pictures, text = _in_text(config, settings, text)
    tower = TowerSpec(
        pictures=pictures,
        patch_width=3 * settings.patch**2,
        most_patches=settings.tokens,
        before=(
            Normalize(f"{_EMBEDDER}.patch_ln1", norm),
            Project(f"{_EMBEDDER}.patch_dense", width, exact=True),
            Normalize(f"{_EMBEDDER}.patch_ln2", norm),
            AddPositions(f"{_EMBEDDER}.positions", (places, 2), taps=2),
        ),
        layers=(),
        names=WeightNames(),
        after=(
            Merge(1),
            Normalize(f"{_EMBEDDER}.pos_norm", norm),
            Normalize("", replace(parts.rms_norm(vision), gain=False)),
            _projection(text),
        ),
        renames=(
            (".vision_embedder.", ".embed_vision."),
            (".multimodal_embedder.", "."),
            (".pos_embedding.", ".positions.weight."),
        ),
    )
    return Seeing(tower, text)


def _vision(config: Config) -> Config:
    if config.get("vision_config") is None:
        config.reject("vision_config", "the settings of a tower")
    vision = config.section("vision_config")
    vision.set_defaults(patch_size=16, pooling_kernel_size=3, rms_norm_eps=1e-6)
    return vision


def _settings(config: Config, vision: Config) -> Settings:
    patch, pool = vision.size("patch_size", most=256), vision.size("pooling_kernel_size", most=16)
    processor = towers.processor_of(config)
    processor.set_defaults(patch_size=16, pooling_kernel_size=3, max_soft_tokens=280)
    processor.require("patch_size", patch)
    processor.require("pooling_kernel_size", pool)
    processor.require("do_resize", True)
    scaling = towers.scaling(processor, mean=0, std=1, normalize=False)
    tokens = processor.size("max_soft_tokens", most=4096)
    return Settings(scaling, tokens, patch, pool, table_strides=(2, 1), rotary=False)


def _layer(vision: Config) -> LayerSpec:
    attention, norm = parts.grouped_heads(vision), parts.rms_norm(vision)
    if attention.head_dim % 4:
        vision.reject("head_dim", "a multiple of 4")
    given = vision.section(rope_key(vision))
    given.require("rope_type", "axial", "default")
    theta = given.optional_number("rope_theta") or vision.optional_number("rope_theta") or 100
    half = as_floats(plain_frequencies(theta, attention.head_dim // 2))
    attention = replace(
        attention,
        scale=1.0,
        causal=False,
        qk_norm=norm,
        v_norm=replace(norm, gain=False),
        rope=RopeSpec(half * 2, axes=(0,) * len(half) + (1,) * len(half), runs=2),
    )
    norms = BranchNorms(norm, on_output=norm)
    return LayerSpec(attention, parts.mlp(vision), norms, norms)


def _projection(text: ModelSpec) -> Project:
    return Project(f"{_EMBEDDER}.embedding_projection", text.width, bias=False)


def _in_text(config: Config, settings: Settings, text: ModelSpec) -> tuple[PictureInfo, ModelSpec]:
    """Only layers with a window look ahead in a picture, and in the small models none does."""
    config.set_defaults(image_token_id=258880)
    own, last = config.section("text_config"), text.vocab_size - 1
    default = "vision" if config.get("model_type") == "gemma4_unified" else None
    own.set_defaults(pad_token_id=0, use_bidirectional_attention=default)

    def seeing(layer: LayerSpec) -> LayerSpec:
        if layer.layer_input is not None:
            pad = own.size("pad_token_id", least=0, most=last)
            layer = replace(layer, layer_input=replace(layer.layer_input, masked_token=pad))
        slides = layer.attention is not None and layer.attention.window is not None
        looks_ahead = slides and own.get("use_bidirectional_attention") == "vision"
        return parts.with_attention(layer, two_way_spans=looks_ahead)

    layers = tuple(map(seeing, text.layers))
    pictures = PictureInfo(
        "gemma4",
        towers.stored(settings),
        placeholder=config.size("image_token_id", least=0, most=last),
        patch_pixels=settings.patch**2,
        two_way=any(layer.attention and layer.attention.two_way_spans for layer in layers),
    )
    return pictures, replace(text, layers=layers)
