"""Qwen 2 and 3, the text models of Qwen2.5-VL and Qwen3-VL, and Mellum, a sparse Qwen 3."""

from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import ExpertNames, WeightNames
from qiln.models.parts import Described
from qiln.models.rope import MROPE_KEYS, read_rope, read_typed_rope, set_default_rope
from qiln.models.spec import AttentionSpec, ModelSpec


def qwen2(config: Config) -> Described:
    _set_defaults(config)
    return _dense(config, replace(parts.rotary_attention(config), qkv_bias=True))


def qwen3(config: Config) -> Described:
    _set_defaults(config)
    config.set_defaults(head_dim=128)
    return _dense(config, _normed_attention(config))


def qwen3_moe(config: Config) -> Described:
    _set_defaults(config)
    config.set_defaults(hidden_size=2048, num_hidden_layers=24, num_key_value_heads=4)
    config.set_defaults(intermediate_size=6144, moe_intermediate_size=768, decoder_sparse_step=1)
    config.set_defaults(num_experts=128, num_experts_per_tok=8)
    attention = replace(_normed_attention(config), window=_window(config))
    return _sparse(config, attention, renormalize=config.flag("norm_topk_prob")), WeightNames()


def mellum(config: Config) -> Described:
    _set_defaults(config)
    parts.set_sizes(config, vocab=98304, width=2304, layers=28, heads=32, context=131072)
    config.set_defaults(intermediate_size=7168, num_key_value_heads=4, head_dim=128)
    config.set_defaults(num_experts=64, num_experts_per_tok=8, moe_intermediate_size=896)
    config.set_defaults(sliding_window=1024, norm_topk_prob=True)
    config.set_spellings(num_experts=("num_local_experts", "num_experts"))
    thetas = {parts.FULL: {"rope_theta": 5e5}, parts.SLIDING: {"rope_theta": 1e4}}
    set_default_rope(config, **thetas)
    norm, renormalize = parts.rms_norm(config), config.flag("norm_topk_prob")
    heads = parts.grouped_heads(config, bias=config.flag("attention_bias"))

    def attention(slides: bool) -> AttentionSpec:
        rope = read_typed_rope(config, heads.head_dim, parts.SLIDING if slides else parts.FULL)
        window = config.size("sliding_window") if slides else None
        return replace(heads, qk_norm=norm, rope=rope, window=window)

    experts = parts.experts(config, "moe_intermediate_size", renormalize=renormalize)
    sliding, mlps = (
        parts.sliding_layers(config, lambda _: False),
        parts.dense_or_sparse(config, experts, 0),
    )
    layers = [
        parts.serial_layer(attention(slides), mlp, norm)
        for slides, mlp in zip(sliding, mlps, strict=True)
    ]
    names = WeightNames(modules=ModuleNames(passed_over=("mtp",)))
    return parts.decoder(config, layers, norm), names


def qwen2_5_vl_text(config: Config) -> Described:
    _set_defaults(config)
    parts.set_sizes(config, vocab=152064, width=8192, layers=80, heads=64, context=32768)
    config.set_defaults(intermediate_size=29568, num_key_value_heads=8, max_window_layers=80)
    config.set_defaults(rms_norm_eps=1e-5, rope_theta=1e6)
    return _dense(config, replace(_mrope_attention(config, bias=False), qkv_bias=True))


def qwen3_vl_text(config: Config) -> Described:
    _set_defaults(config)
    config.set_defaults(head_dim=128, max_position_embeddings=128000, rope_theta=5e5)
    norm = parts.rms_norm(config)
    layer = parts.serial_layer(_qwen3_vl_attention(config), parts.mlp(config), norm)
    return parts.decoder(config, layer, norm), WeightNames()


def qwen3_vl_moe_text(config: Config) -> Described:
    _set_defaults(config)
    parts.set_sizes(config, vocab=151936, width=2048, layers=24, heads=16, context=128000)
    config.set_defaults(intermediate_size=5632, moe_intermediate_size=1408, decoder_sparse_step=1)
    config.set_defaults(num_experts=60, num_experts_per_tok=4, num_key_value_heads=16)
    config.set_defaults(rope_theta=5e5)
    config.require("norm_topk_prob", True)
    spec = _sparse(config, _qwen3_vl_attention(config), renormalize=True)
    return spec, WeightNames(experts=ExpertNames(transposed=None))


def _mrope_attention(config: Config, *, bias: bool) -> AttentionSpec:
    attention, old = parts.grouped_heads(config, bias=bias), {"mrope": "default"}
    rope = read_rope(config, attention.head_dim, type_names=old, own_keys=MROPE_KEYS)
    return replace(attention, rope=rope)


def _qwen3_vl_attention(config: Config) -> AttentionSpec:
    config.require("use_sliding_window", False)
    attention = _mrope_attention(config, bias=config.flag("attention_bias"))
    return replace(attention, qk_norm=parts.rms_norm(config))


def _sparse(config: Config, attention: AttentionSpec, *, renormalize: bool) -> ModelSpec:
    config.set_spellings(num_experts=("num_local_experts", "num_experts"))
    norm = parts.rms_norm(config)
    layer = parts.serial_layer(attention, parts.mlp(config), norm)
    if config.size("num_experts", least=0):
        experts = parts.experts(config, "moe_intermediate_size", renormalize=renormalize)
        layer = replace(layer, mlp=experts)
    return with_dense_layers(config, parts.decoder(config, layer, norm))


def with_dense_layers(config: Config, spec: ModelSpec) -> ModelSpec:
    """Puts a plain MLP into the layers that the config leaves without experts."""
    step, dense_only = config.size("decoder_sparse_step"), config.sequence("mlp_only_layers") or ()
    dense = parts.mlp(config)
    layers = (
        replace(layer, mlp=dense) if (index + 1) % step or index in dense_only else layer
        for index, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))


def _set_defaults(config: Config) -> None:
    parts.set_sizes(config, vocab=151936, width=4096, layers=32, heads=32, context=32768)
    config.set_defaults(intermediate_size=22016, num_key_value_heads=32, hidden_act="silu")
    config.set_defaults(
        rms_norm_eps=1e-6, rope_theta=1e4, sliding_window=4096, max_window_layers=28
    )


def _normed_attention(config: Config) -> AttentionSpec:
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    return replace(attention, qk_norm=parts.rms_norm(config))


def _window(config: Config) -> int | None:
    window = config.get("sliding_window") is not None and config.flag("use_sliding_window")
    return config.size("sliding_window") if window else None


def _dense(config: Config, attention: AttentionSpec) -> Described:
    norm = parts.rms_norm(config)
    layer = parts.serial_layer(attention, parts.mlp(config), norm)
    window, first = _window(config), config.size("max_window_layers", least=0)
    sliding = parts.sliding_layers(config, lambda index: window is not None and index >= first)
    if window is None and any(sliding):
        config.reject("layer_types", "all full_attention, unless use_sliding_window is true")
    layers = [parts.with_window(layer, window if slides else None) for slides in sliding]
    return parts.decoder(config, layers, norm), WeightNames()
