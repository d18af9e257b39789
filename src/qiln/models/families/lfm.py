"""Liquid's LFM 2 and 3: gated short convolutions, with attention in a few layers."""

from collections.abc import Callable
from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import (
    NUMBERED_MATRICES,
    ExpertNames,
    Fused,
    NormNames,
    RecurrentNames,
    WeightNames,
    separate,
)
from qiln.models.parts import FULL, SLIDING, Described
from qiln.models.rope import read_typed_rope, set_default_rope
from qiln.models.spec import AttentionSpec, ExpertsSpec, MlpSpec, ShortConvolutionSpec

_First = AttentionSpec | ShortConvolutionSpec

_LFM3_NAMES = WeightNames(
    final_norm="embedding_norm",
    attention_norms=NormNames("operator_norm", "post_operator_norm"),
    recurrent=RecurrentNames(
        "conv", (Fused("in_proj", ("b", "c", "x")), *separate(out="out_proj")), convolution="conv"
    ),
    mlp_norms=NormNames("ffn_norm", "post_ffn_norm"),
    gate="feed_forward.w1",
    up="feed_forward.w3",
    down="feed_forward.w2",
    modules=ModuleNames(((".self_attn.gate_proj.", ".self_attn.g_proj."),)),
)
_LFM2_NAMES = replace(
    _LFM3_NAMES,
    out="self_attn.out_proj",
    q_norm="self_attn.q_layernorm",
    k_norm="self_attn.k_layernorm",
    experts=ExpertNames(
        "feed_forward.experts",
        *("w1", "w3", "w2"),
        router="feed_forward.gate",
        selection_bias="feed_forward.expert_bias",
    ),
    modules=ModuleNames(NUMBERED_MATRICES),
)


def lfm2(config: Config) -> Described:
    _set_defaults(config)
    config.set_defaults(block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1)
    config.set_defaults(block_multiple_of=256)
    config.set_spellings(intermediate_size=("block_ff_dim", "intermediate_size"))
    width = config.size("intermediate_size", least=2)
    if config.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if multiplier := config.optional_number("block_ffn_dim_multiplier"):
            step = config.size("block_multiple_of")
            width = -(-int(multiplier * width) // step) * step
    return _lfm2(config, lambda _: MlpSpec(width, "silu", gated=True))


def lfm2_moe(config: Config) -> Described:
    _set_defaults(config)
    config.set_defaults(hidden_size=2048, intermediate_size=7168, moe_intermediate_size=1792)
    config.set_defaults(num_experts=32, num_experts_per_tok=4, num_dense_layers=2)
    config.set_defaults(use_expert_bias=True, routed_scaling_factor=1, norm_topk_prob=True)
    config.set_defaults(hidden_act="silu")
    config.require("hidden_act", "silu")
    sparse = replace(
        parts.experts(config, "moe_intermediate_size", renormalize=config.flag("norm_topk_prob")),
        scoring="sigmoid",
        selection_bias=config.flag("use_expert_bias"),
        renormalize_eps=1e-6,
        scale=config.number("routed_scaling_factor"),
    )
    dense, dense_layers = parts.mlp(config), config.size("num_dense_layers", least=0)
    return _lfm2(config, lambda index: dense if index < dense_layers else sparse)


def lfm3(config: Config) -> Described:
    parts.set_sizes(config, vocab=128000, width=2048, layers=24, heads=16, context=128000)
    config.set_defaults(intermediate_size=7680, num_key_value_heads=4, head_dim=128)
    config.set_defaults(rms_norm_eps=1e-5, conv_L_cache=7, sliding_window=256)
    config.set_defaults(use_sandwich_norm=True, use_attention_gate=True, tie_word_embeddings=True)
    config.set_spellings(rms_norm_eps=("rms_norm_eps", "norm_eps"))
    far = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6}
    set_default_rope(config, full_attention=far, sliding_attention={"rope_theta": 1e4})
    norm = parts.rms_norm(config)
    attention = parts.grouped_heads(config, bias=config.flag("attention_bias"))
    gated = config.flag("use_attention_gate")
    attention = replace(attention, qk_norm=norm, output_gate="head" if gated else None)

    def by_default(index: int) -> str:
        return FULL if index % 4 == 2 else SLIDING if index and index % 4 == 0 else "conv"

    def first(kind: str) -> _First:
        if kind == "conv":
            return _convolution(config)
        window = config.optional_size("sliding_window") if kind == SLIDING else None
        rope = read_typed_rope(config, attention.head_dim, kind)
        return replace(attention, rope=rope, window=window)

    kinds = parts.layer_types(config, {kind: kind for kind in (FULL, SLIDING, "conv")}, by_default)
    mlp = MlpSpec(config.size("intermediate_size"), "silu", gated=True)
    layers = [parts.serial_layer(first(kind), mlp, norm) for kind in kinds]
    if config.flag("use_sandwich_norm"):
        norms = replace(layers[0].mlp_norms, on_output=norm)
        layers = [replace(layer, attention_norms=norms, mlp_norms=norms) for layer in layers]
    return parts.decoder(config, layers, norm), _LFM3_NAMES


def _set_defaults(config: Config) -> None:
    parts.set_sizes(config, vocab=65536, width=2560, layers=32, heads=32, context=128000)
    config.set_defaults(intermediate_size=12288, num_key_value_heads=8, conv_L_cache=3)
    config.set_defaults(rms_norm_eps=1e-5, rope_theta=1e6, tie_word_embeddings=True)
    config.set_spellings(rms_norm_eps=("norm_eps",))
    config.set_spellings(tie_word_embeddings=("tie_embedding", "tie_word_embeddings"))


def _lfm2(config: Config, mlp_of: Callable[[int], MlpSpec | ExpertsSpec]) -> Described:
    norm, attending = parts.rms_norm(config), config.sequence("full_attn_idxs")
    kinds: dict[str, _First] = {
        FULL: replace(parts.rotary_attention(config), qk_norm=norm),
        "conv": _convolution(config),
    }
    firsts = parts.layer_types(
        config, kinds, lambda index: FULL if attending is None or index in attending else "conv"
    )
    layers = [parts.serial_layer(first, mlp_of(index), norm) for index, first in enumerate(firsts)]
    return parts.decoder(config, layers, norm), _LFM2_NAMES


def _convolution(config: Config) -> ShortConvolutionSpec:
    kernel = config.size("conv_L_cache", least=2, most=parts.MAX_KERNEL)
    return ShortConvolutionSpec(kernel, config.flag("conv_bias"))
