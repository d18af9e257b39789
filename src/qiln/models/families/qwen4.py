"""Qwen 4: Qwen 3.5's layers between gated streams, with an indexer and tables of n-grams."""

from dataclasses import replace
from typing import Literal

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.families import qwen3_5
from qiln.models.parts import Described
from qiln.models.spec import (
    AttentionSpec,
    BranchNorms,
    ExpertsSpec,
    IndexerSpec,
    LayerSpec,
    MlpSpec,
    NgramSpec,
    NormSpec,
    StreamsSpec,
)

_GATES: dict[str, Literal["silu", "sigmoid"]] = {"silu": "silu", "sigmoid": "sigmoid"}
_MOST_TAPS = 32


def qwen4_text(config: Config) -> Described:
    _set_defaults(config)
    _set_indexer_defaults(config, heads=16)
    config.require("ple_layer_ids", [])
    return _describe(config, parts.mlp(config))


def qwen4_moe_text(config: Config) -> Described:
    _set_indexer_defaults(config, heads=4)
    return qwen4_exp_text(config)


def qwen4_exp_text(config: Config) -> Described:
    _set_defaults(config)
    config.set_defaults(moe_intermediate_size=512, shared_expert_intermediate_size=512)
    config.set_defaults(num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)
    return _describe(config, qwen3_5.experts(config, renormalize=config.flag("norm_topk_prob")))


def _set_defaults(config: Config) -> None:
    qwen3_5.set_defaults(config)
    config.set_defaults(hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2)
    config.set_defaults(partial_rotary_factor=1.0, hc_count=4, hc_lowrank=320)


def _set_indexer_defaults(config: Config, heads: int) -> None:
    config.set_defaults(indexer_n_heads=heads, indexer_kv_heads=1, indexer_head_dim=256)
    config.set_defaults(indexer_budget=2048, indexer_compress_ratio=4)


def _describe(config: Config, mlp: MlpSpec | ExpertsSpec) -> Described:
    norm = replace(parts.rms_norm(config), gain_offset=1.0)
    attention = qwen3_5.gated_attention(config, norm)
    if config.get("indexer_budget") is not None:
        attention = replace(attention, indexer=_indexer(config, attention, norm))
    gate = config.choice(
        "output_gate_type" if config.get("output_gate_type") else "hidden_act", _GATES
    )
    plain = LayerSpec(attention, mlp, BranchNorms(), BranchNorms())
    rule = replace(qwen3_5.delta_rule(config), gate=gate)
    kinds = {
        "indexed_attention": plain,
        parts.FULL: plain,
        "linear_attention": replace(plain, attention=None, recurrent=rule),
    }
    layers = qwen3_5.by_layer_type(config, kinds)
    for number in config.sequence("ple_layer_ids") or ():
        if type(number) is not int or not 0 < number <= parts.MAX_LAYERS:
            config.reject("ple_layer_ids", "a list of layers, counted from 1")
        if number <= len(layers):  # else the model was cut short
            layers[number - 1] = replace(layers[number - 1], ngrams=_ngrams(config))
    streams = StreamsSpec(
        config.size("hc_count", least=2, most=64), config.size("hc_lowrank"), norm
    )
    spec = replace(parts.decoder(config, layers, None), streams=streams)
    return spec, qwen3_5.hybrid_names(attention)


def _indexer(config: Config, attention: AttentionSpec, norm: NormSpec) -> IndexerSpec:
    config.require("indexer_kv_heads", 1)
    assert attention.rope is not None
    rotated = 2 * len(attention.rope.frequencies)
    head_dim = config.size("indexer_head_dim", least=rotated, most=parts.MAX_HEAD_DIM)
    if head_dim % 2:
        config.refuse("indexer_head_dim", "it must be even")
    budget = config.size("indexer_budget", most=2**20)
    config.size("indexer_compress_ratio", most=_MOST_TAPS)
    group = config.divisor("indexer_compress_ratio", budget, "tokens of indexer_budget")
    heads = config.size("indexer_n_heads", most=parts.MAX_HEADS)
    return IndexerSpec(heads, head_dim, group, budget // group, norm)


def _ngrams(config: Config) -> NgramSpec:
    """The checkpoint holds the hashes' constants, so `seed` and the tables' sizes are not read."""
    config.set_defaults(ngram_size=3, heads_per_ngram=8, ple_conv_kernel_size=4)
    length = config.size("ngram_size", least=2, most=8)
    heads = (length - 1) * config.size("heads_per_ngram", most=32)
    width = config.optional_size("ple_embed_dim") or config.size("hidden_size")
    if width % heads:
        config.reject("ple_embed_dim", f"a multiple of the {heads} heads of n-grams")
    kernel = config.size("ple_conv_kernel_size", least=2, most=(_MOST_TAPS - 1) // length + 1)
    ends = config.get("eos_token_id")
    separator = ends[0] if isinstance(ends, list) and ends else ends
    if type(separator) is not int or not 0 <= separator < config.size("vocab_size"):
        config.reject("eos_token_id", "the token at which n-grams start again")
    return NgramSpec(length, heads, width, kernel, separator)
