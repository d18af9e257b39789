"""Llama, and the families that differ from it in a few settings."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import ExpertNames, NormNames, WeightNames
from qiln.models.parts import Described
from qiln.models.spec import BranchNorms, LayerSpec


def llama(config: Config) -> Described:
    _set_llama_defaults(config)
    norm = parts.rms_norm(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    layer = parts.serial_layer(attention, parts.mlp(config, bias=config.flag("mlp_bias")), norm)
    return parts.decoder(config, layer, norm), WeightNames()


def granite(config: Config) -> Described:
    spec, names = llama(config)
    config.set_defaults(
        embedding_multiplier=1, attention_multiplier=1, residual_multiplier=1, logits_scaling=1
    )
    layer = replace(
        spec.layers[0],
        attention=replace(spec.layers[0].attention, scale=config.number("attention_multiplier")),
        residual_scale=config.number("residual_multiplier"),
    )
    spec = replace(
        spec,
        embedding=replace(spec.embedding, scale=config.number("embedding_multiplier")),
        layers=(layer,) * len(spec.layers),
        head=replace(spec.head, scale=1 / config.number("logits_scaling")),
    )
    return spec, names


def mistral(config: Config) -> Described:
    _set_mistral_defaults(config)
    config.set_defaults(sliding_window=4096)
    norm = parts.rms_norm(config)
    layer = parts.serial_layer(parts.rotary_attention(config), parts.mlp(config), norm)
    window = config.optional_size("sliding_window")
    sliding = parts.sliding_layers(config, lambda _: True)
    layers = [parts.with_window(layer, window if slides else None) for slides in sliding]
    return parts.decoder(config, layers, norm), WeightNames()


def mixtral(config: Config) -> Described:
    _set_mistral_defaults(config)
    config.set_defaults(rms_norm_eps=1e-5, rope_theta=1e6, num_experts=8, num_experts_per_tok=2)
    config.set_spellings(num_experts=("num_experts", "num_local_experts"))
    norm = parts.rms_norm(config)
    experts = parts.experts(config, "intermediate_size", renormalize=True)
    layer = parts.serial_layer(parts.rotary_attention(config), experts, norm)
    layer = parts.with_window(layer, config.optional_size("sliding_window"))
    names = WeightNames(experts=ExpertNames("block_sparse_moe", gate="w1", up="w3", down="w2"))
    return parts.decoder(config, layer, norm), names


def olmo2(config: Config) -> Described:
    _set_llama_defaults(config)
    config.set_defaults(vocab_size=50304, rms_norm_eps=1e-5)
    norm = parts.rms_norm(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    attention = replace(attention, qk_norm=norm, qk_norm_per_head=False)
    norms = BranchNorms(on_output=norm)
    names = WeightNames(
        attention_norms=NormNames(on_output="post_attention_layernorm"),
        mlp_norms=NormNames(on_output="post_feedforward_layernorm"),
    )
    return parts.decoder(config, LayerSpec(attention, parts.mlp(config), norms, norms), norm), names


def _set_llama_defaults(config: Config) -> None:
    parts.set_sizes(config, vocab=32000, width=4096, layers=32, heads=32, context=2048)
    config.set_defaults(
        intermediate_size=11008, hidden_act="silu", rms_norm_eps=1e-6, rope_theta=1e4
    )


def _set_mistral_defaults(config: Config) -> None:
    _set_llama_defaults(config)
    config.set_defaults(
        intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072
    )
