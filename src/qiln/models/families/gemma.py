"""Gemma 1, 2 and 3. They scale the embedding, and store each norm's gain less one."""

from collections.abc import Iterable
from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import NormNames, WeightNames
from qiln.models.parts import Described
from qiln.models.rope import read_layer_rope
from qiln.models.spec import AttentionSpec, BranchNorms, LayerSpec, ModelSpec, NormSpec


def gemma(config: Config) -> Described:
    _set_defaults(config)
    mlp = parts.mlp(config)
    if config.get("hidden_act") == "gelu":  # the first releases say so, and mean the tanh form
        mlp = replace(mlp, activation="gelu_tanh")
    stated = config.get("hidden_activation") and config.choice(
        "hidden_activation", parts.ACTIVATIONS
    )
    if stated and stated != mlp.activation:
        config.refuse("hidden_activation", "it must agree with hidden_act")
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    return _decoder(config, parts.serial_layer(attention, mlp, _norm(config))), WeightNames()


def gemma2(config: Config) -> Described:
    _set_gemma2_defaults(config)
    config.set_defaults(attn_logit_softcapping=50, final_logit_softcapping=30)
    full = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    full = replace(full, soft_cap=config.optional_number("attn_logit_softcapping"))
    return _alternating(config, full, sliding=full, period=2)


def gemma3_text(config: Config) -> Described:
    _set_gemma2_defaults(config)
    config.set_defaults(vocab_size=262208, max_position_embeddings=131072)
    config.set_defaults(rope_theta=1e6, rope_local_base_freq=1e4, sliding_window_pattern=6)
    config.require("attn_logit_softcapping")  # transformers takes it, and does not apply it
    attention = parts.grouped_heads(config, bias=config.flag("attention_bias"))
    attention = replace(attention, qk_norm=_norm(config))
    far = read_layer_rope(config, attention.head_dim, "full_attention", "rope_theta")
    near = read_layer_rope(config, attention.head_dim, "sliding_attention", "rope_local_base_freq")
    period = config.size("sliding_window_pattern")
    full, sliding = replace(attention, rope=far), replace(attention, rope=near)
    spec, names = _alternating(config, full, sliding, period)
    if config.flag("use_bidirectional_attention"):
        spec = replace(spec, layers=tuple(map(_both_ways, spec.layers)))
    return spec, names


def _both_ways(layer: LayerSpec) -> LayerSpec:
    """The stated window then spans both sides."""
    window = layer.attention and layer.attention.window
    return parts.with_attention(layer, causal=False, window=window and window // 2 + 1)


def _set_defaults(config: Config) -> None:
    parts.set_sizes(config, vocab=256000, width=3072, layers=28, heads=16, context=8192)
    config.set_defaults(intermediate_size=24576, num_key_value_heads=16, head_dim=256)
    config.set_defaults(hidden_act="gelu_pytorch_tanh", rms_norm_eps=1e-6, rope_theta=1e4)
    config.set_defaults(tie_word_embeddings=True)


def _set_gemma2_defaults(config: Config) -> None:
    _set_defaults(config)
    parts.set_sizes(config, vocab=256000, width=2304, layers=26, heads=8, context=8192)
    config.set_defaults(intermediate_size=9216, num_key_value_heads=4)
    config.set_defaults(query_pre_attn_scalar=256, sliding_window=4096)
    config.set_spellings(hidden_act=("hidden_activation",))


def _norm(config: Config) -> NormSpec:
    return replace(parts.rms_norm(config), gain_offset=1.0)


def _decoder(config: Config, layers: LayerSpec | Iterable[LayerSpec]) -> ModelSpec:
    spec = parts.decoder(config, layers, _norm(config))
    return replace(spec, embedding=replace(spec.embedding, scale=spec.width**0.5))


def _alternating(
    config: Config, full: AttentionSpec, sliding: AttentionSpec, period: int
) -> Described:
    """The last layer of every `period` sees the whole context."""
    scale = config.number("query_pre_attn_scalar") ** -0.5
    full = replace(full, scale=scale)
    sliding = replace(sliding, scale=scale, window=config.optional_size("sliding_window"))
    mlp, norms = parts.mlp(config), BranchNorms(_norm(config), on_output=_norm(config))
    layers = [
        LayerSpec(sliding if slides else full, mlp, norms, norms)
        for slides in parts.sliding_layers(config, lambda index: (index + 1) % period > 0)
    ]
    spec = _decoder(config, layers)
    head = replace(spec.head, soft_cap=config.optional_number("final_logit_softcapping"))
    names = WeightNames(
        attention_norms=NormNames("input_layernorm", "post_attention_layernorm"),
        mlp_norms=NormNames("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )
    return replace(spec, head=head), names
