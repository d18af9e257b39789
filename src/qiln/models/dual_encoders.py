"""CLIP and SigLIP: an encoder of texts and one of pictures, whose vectors share a space."""

from dataclasses import replace

from qiln.info import ModuleNames, PoolingInfo
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.parts import Described
from qiln.models.spec import DenseSpec, EmbeddingSpec, PoolingSpec
from qiln.models.towers import clip
from qiln.models.towers import parts as towers
from qiln.models.towers.spec import (
    FirstRow,
    Normalize,
    PoolByQuery,
    Project,
    Step,
    TowerSpec,
    UnitLength,
)

DUAL_ENCODERS = "clip", "siglip", "siglip2"
TOWERS = "vision_model", "visual_projection"
_SCORING = "logit_scale", "logit_bias"  # they turn a cosine into a logit
_OLD_EOS = 2  # what CLIP's first configs wrongly gave


def text_half(config: Config, family: str) -> Described:
    for key in ("pooling", "labels", "sentence_transformers"):
        config.require(key)
    text, is_clip = _half(config, "text_config", family), family == "clip"
    clip.set_defaults(text, family)
    text.require("is_causal", is_clip)
    if is_clip:
        parts.set_sizes(text, vocab=49408, width=512, layers=12, heads=8, context=77)
        text.set_defaults(intermediate_size=2048, eos_token_id=49407)
        dense = DenseSpec("text_projection", _projection_width(config), bias=False)
        end = text.size("eos_token_id", least=0)
        info = PoolingInfo("last", normalized=True, ends_at="largest" if end == _OLD_EOS else end)
    else:
        text.set_defaults(vocab_size=32000, max_position_embeddings=64)
        width = text.optional_size("projection_size") or text.size("hidden_size")
        dense, length = DenseSpec("text_model.head", width), text.size("max_position_embeddings")
        info = PoolingInfo("last", lower_case=True, normalized=True, padded_to=length)
    norm = parts.layer_norm(text, "layer_norm_eps")
    layers = [parts.with_attention(each, causal=is_clip) for each in towers.vit_layers(text, norm)]
    spec = parts.decoder(text, layers, norm)
    spec = replace(
        spec,
        embedding=EmbeddingSpec(spec.width, positions=spec.trained_context),
        pooling=PoolingSpec("last", (dense, "normalize"), info),
    )
    names = replace(
        towers.vit_names("text_model"),
        embedding="embeddings.token_embedding",
        positions="embeddings.position_embedding",
        final_norm="final_layer_norm",
        buffers=("embeddings.position_ids",),
        modules=ModuleNames(passed_over=(*TOWERS, *_SCORING)),
    )
    return spec, names


def picture_half(config: Config, family: str) -> TowerSpec:
    vision, processor = _half(config, "vision_config", family), towers.processor_of(config)
    root = TOWERS[0]
    if family == "siglip2":
        tower = clip.flexible_tower(vision, processor, root)
    else:
        tower = clip.square_tower(vision, processor, family, root)
    norm = parts.layer_norm(vision, "layer_norm_eps")
    last_norm = Normalize(f"{root}.post_layernorm", norm)
    after: tuple[Step, ...]
    if family == "clip":
        width = _projection_width(config)
        after = FirstRow(), last_norm, Project(TOWERS[1], width, bias=False, exact=True)
    else:
        vision.require("vision_use_head", True)
        heads, mlp = vision.size("num_attention_heads"), parts.mlp(vision, gated=False, bias=True)
        after = last_norm, PoolByQuery(f"{root}.head", heads, norm, mlp)
    renames = (".in_proj_weight.", ".in_proj.weight."), (".in_proj_bias.", ".in_proj.bias.")
    return replace(tower, after=(*after, UnitLength()), renames=renames)


def _half(config: Config, key: str, family: str) -> Config:
    """CLIP's first configs have each half twice, and the older spelling wins."""
    is_old = family == "clip" and config.get(f"{key}_dict") is not None
    return config.section(f"{key}_dict" if is_old else key)


def _projection_width(config: Config) -> int:
    config.set_defaults(projection_dim=512)
    return config.size("projection_dim")
