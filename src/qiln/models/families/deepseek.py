"""DeepSeek V2 and V3, and the families that have taken over their latent attention."""

import math
from collections.abc import Collection
from dataclasses import replace

from qiln.models import parts, routing
from qiln.models.config import Config
from qiln.models.names import WeightNames
from qiln.models.parts import MAX_HEAD_DIM, Described
from qiln.models.rope import query_growth, read_rope, rope_key, set_default_rope
from qiln.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    RopeSpec,
)

_INNER_NORM = NormSpec("rms", 1e-6)  # whatever rms_norm_eps says


def deepseek_v2(config: Config) -> Described:
    parts.set_sizes(config, vocab=102400, width=4096, layers=32, heads=32, context=2048)
    _set_defaults(config, intermediate_size=11008, first_k_dense_replace=0, topk_method="greedy")
    config.set_defaults(num_experts=64, moe_intermediate_size=1407, n_shared_experts=2)
    config.set_if_null("num_experts_per_tok", 6)
    # transformers ignores this, and the checkpoints' own code does not.
    config.require("norm_topk_prob", False)
    grouped = config.choice("topk_method", {"greedy": False, "group_limited_greedy": True})
    experts = routing.softmax_experts(config, group_best=1 if grouped else None)
    bias = config.flag("mlp_bias")
    experts = routing.with_shared_experts(config, experts, bias=bias)
    mlps = _dense_first(config, parts.mlp(config, bias=bias), experts)
    return _model(config, _attention(config), mlps), WeightNames(experts=routing.EXPERT_NAMES)


def deepseek_v3(config: Config) -> Described:
    parts.set_sizes(config, vocab=129280, width=7168, layers=61, heads=128, context=4096)
    _set_defaults(config, intermediate_size=18432, first_k_dense_replace=3, norm_topk_prob=True)
    config.set_defaults(num_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048)
    config.set_defaults(n_group=8, topk_group=4, routed_scaling_factor=2.5)
    experts = routing.with_shared_experts(config, routing.sigmoid_experts(config))
    return _with_draft_head(config, _dense_first(config, parts.mlp(config), experts), experts)


def glm4_moe_lite(config: Config) -> Described:
    parts.set_sizes(config, vocab=154880, width=2048, layers=47, heads=20, context=202752)
    _set_defaults(config, intermediate_size=10240, rms_norm_eps=1e-5, norm_topk_prob=True)
    config.set_defaults(q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256)
    config.set_defaults(num_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536)
    config.set_defaults(routed_scaling_factor=1.8)
    config.set_spellings(qk_rope_head_dim=("head_dim", "qk_rope_head_dim"))
    experts = routing.with_shared_experts(config, routing.sigmoid_experts(config))
    return _with_draft_head(config, parts.dense_or_sparse(config, experts, 1), experts)


def mistral4(config: Config) -> Described:
    parts.set_sizes(config, vocab=131072, width=4096, layers=36, heads=32, context=1048576)
    _set_defaults(config, intermediate_size=12288, first_k_dense_replace=0, norm_topk_prob=True)
    config.set_defaults(kv_lora_rank=256, q_lora_rank=1024, qk_nope_head_dim=64)
    config.set_defaults(num_experts=128, num_experts_per_tok=4, moe_intermediate_size=2048)
    stretch = {"factor": 128, "original_max_position_embeddings": 8192}
    scales = {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
    set_default_rope(config, rope_type="yarn", rope_theta=1e4, **stretch, **scales)
    # Here RoPE's share is of the whole head, so it only repeats qk_rope_head_dim.
    rotary = config.size("qk_rope_head_dim", most=MAX_HEAD_DIM)
    whole = rotary + config.size("qk_nope_head_dim", most=MAX_HEAD_DIM)
    config.set_defaults(partial_rotary_factor=rotary / whole)
    own_keys = "llama_4_scaling_beta", "max_position_embeddings"
    rope = read_rope(config, whole, partial=True, own_keys=own_keys)
    if 2 * len(rope.frequencies) != rotary:
        config.reject("qk_rope_head_dim", "the share of a head that partial_rotary_factor names")
    attention = _attention(config, config.flag("rope_interleave"), rope)
    attention = replace(attention, query_growth=query_growth(config))
    experts = routing.with_shared_experts(config, routing.softmax_experts(config, group_best=2))
    mlps = _dense_first(config, parts.mlp(config), experts)
    return _model(config, attention, mlps), WeightNames(experts=routing.EXPERT_NAMES)


def youtu(config: Config) -> Described:
    parts.set_sizes(config, vocab=128256, width=2048, layers=32, heads=16, context=131072)
    _set_defaults(config, intermediate_size=6144, tie_word_embeddings=True)
    attention = _attention(config, config.flag("rope_interleave"))
    return _model(config, attention, [parts.mlp(config)] * parts.layer_count(config)), WeightNames()


def minicpm3(config: Config) -> Described:
    parts.set_sizes(config, vocab=73448, width=2560, layers=62, heads=40, context=32768)
    _set_defaults(config, intermediate_size=6400, rms_norm_eps=1e-5, tie_word_embeddings=True)
    config.set_defaults(kv_lora_rank=256, q_lora_rank=768, qk_nope_head_dim=64, qk_rope_head_dim=32)
    config.set_defaults(scale_emb=12, scale_depth=1.4, dim_model_base=256, v_head_dim=None)
    width, count = config.size("hidden_size"), parts.layer_count(config)
    config.set_if_null("v_head_dim", width // config.size("num_attention_heads"))
    mlps = [parts.mlp(config, bias=config.flag("mlp_bias"))] * count
    model = _model(config, _attention(config, interleaved=False), mlps)
    depth = config.optional_number("scale_depth")
    scale = depth / math.sqrt(count) if depth else 1.0
    return replace(
        model,
        embedding=replace(model.embedding, scale=config.number("scale_emb")),
        layers=tuple(replace(layer, residual_scale=scale) for layer in model.layers),
        head=replace(model.head, scale=(config.optional_size("dim_model_base") or width) / width),
    ), WeightNames()


def _set_defaults(config: Config, **own: object) -> None:
    config.set_defaults(hidden_act="silu", rms_norm_eps=1e-6, rope_theta=1e4, rope_interleave=True)
    config.set_defaults(kv_lora_rank=512, q_lora_rank=1536, v_head_dim=128)
    config.set_defaults(qk_nope_head_dim=128, qk_rope_head_dim=64)
    config.set_defaults(n_shared_experts=1, n_group=1, topk_group=1, routed_scaling_factor=1)
    config.set_defaults(**own)


def _attention(
    config: Config, interleaved: bool = True, rope: RopeSpec | None = None
) -> AttentionSpec:
    heads = config.size("num_attention_heads", most=parts.MAX_HEADS)
    config.require("num_key_value_heads", heads)
    rank, unrotated, rotary, value_dim = (
        config.size(key, most=MAX_HEAD_DIM)
        for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    rope = replace(rope or read_rope(config, rotary), interleaved=interleaved)
    query_rank, bias = config.optional_size("q_lora_rank"), config.flag("attention_bias")
    latent = LatentSpec(unrotated, rotary, value_dim, query_rank, _INNER_NORM)
    scale = _temperature(config) ** 2 / math.sqrt(unrotated + rotary)
    return AttentionSpec(heads, 1, rank, scale, bias, bias, rope=rope, latent=latent)


def _temperature(config: Config) -> float:
    """YaRN's, for the columns that do not rotate too."""
    rope = config.section(rope_key(config))
    rope.set_spellings(rope_type=("rope_type", "type"))
    if rope.get("rope_type") in (None, "default") or not rope.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))


def _dense_first(
    config: Config, dense: MlpSpec, experts: ExpertsSpec
) -> list[MlpSpec | ExpertsSpec]:
    config.require("moe_layer_freq", 1)
    first = config.size("first_k_dense_replace", least=0)
    return [dense if index < first else experts for index in range(parts.layer_count(config))]


def _layer(config: Config, attention: AttentionSpec, mlp: MlpSpec | ExpertsSpec) -> LayerSpec:
    return parts.serial_layer(attention, mlp, parts.rms_norm(config))


def _model(
    config: Config, attention: AttentionSpec, mlps: Collection[MlpSpec | ExpertsSpec]
) -> ModelSpec:
    layers = [_layer(config, attention, mlp) for mlp in mlps]
    return parts.decoder(config, layers, parts.rms_norm(config))


def _with_draft_head(
    config: Config, mlps: Collection[MlpSpec | ExpertsSpec], experts: ExpertsSpec
) -> Described:
    attention = _attention(config, config.flag("rope_interleave"))
    model = _model(config, attention, mlps)
    return routing.with_draft_layer(config, model, _layer(config, attention, experts))
