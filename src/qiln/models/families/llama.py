"""Llama, and the families that differ from it in a few settings."""

from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import NUMBERED_MATRICES, ExpertNames, NormNames, WeightNames
from qiln.models.parts import Described
from qiln.models.rope import query_growth, read_layer_rope, read_rope, set_default_rope
from qiln.models.spec import AttentionSpec, BranchNorms, LayerSpec


def llama(config: Config) -> Described:
    set_llama_defaults(config)
    norm = parts.rms_norm(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    layer = parts.serial_layer(attention, parts.mlp(config, bias=config.flag("mlp_bias")), norm)
    return parts.decoder(config, layer, norm), WeightNames()


def smollm3(config: Config) -> Described:
    parts.set_sizes(config, vocab=128256, width=2048, layers=36, heads=16, context=32768)
    config.set_defaults(intermediate_size=11008, num_key_value_heads=4, hidden_act="silu")
    config.set_defaults(rms_norm_eps=1e-6, rope_theta=2e6, no_rope_layer_interval=4)
    config.set_defaults(tie_word_embeddings=True)
    norm, count = parts.rms_norm(config), parts.layer_count(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    mlp = parts.mlp(config, bias=config.flag("mlp_bias"))
    rotates = config.sequence("no_rope_layers")  # despite its name, 1 means RoPE
    if rotates is None:
        rotates = [
            (index + 1) % config.size("no_rope_layer_interval") > 0 for index in range(count)
        ]
    if len(rotates) < count or any(each not in (0, 1) for each in rotates):
        config.reject("no_rope_layers", f"a list with 0 or 1 for each of the {count} layers")
    window = config.optional_size("sliding_window")
    has_window = config.flag("use_sliding_window") and window is not None
    sliding = parts.sliding_layers(config, lambda index: has_window and not rotates[index])
    if any(sliding) and not has_window:
        config.reject("layer_types", "all full_attention, unless use_sliding_window is true")
    layer = parts.serial_layer(attention, mlp, norm)
    layers = [
        parts.with_attention(
            layer, rope=attention.rope if rotary else None, window=window if slides else None
        )
        for rotary, slides in zip(rotates, sliding, strict=False)
    ]
    return parts.decoder(config, layers, norm), WeightNames()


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
    names = WeightNames(
        experts=ExpertNames(
            "block_sparse_moe.experts", "w1", "w3", "w2", router="block_sparse_moe.gate"
        ),
        modules=ModuleNames(((".block_sparse_moe.", ".mlp."), *NUMBERED_MATRICES)),
    )
    return parts.decoder(config, layer, norm), names


def ministral3(config: Config) -> Described:
    _set_mistral_defaults(config)
    parts.set_sizes(config, vocab=131072, width=4096, layers=34, heads=32, context=262144)
    config.set_defaults(head_dim=128, rms_norm_eps=1e-5)
    stretch = {"factor": 16, "original_max_position_embeddings": 16384}
    scales = {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
    set_default_rope(config, rope_type="yarn", rope_theta=1e6, **stretch, **scales)
    norm, attention = parts.rms_norm(config), parts.grouped_heads(config)
    own_keys = "llama_4_scaling_beta", "max_position_embeddings"
    attention = replace(
        attention,
        rope=read_rope(config, attention.head_dim, own_keys=own_keys),
        window=config.optional_size("sliding_window"),
        query_growth=query_growth(config),
    )
    layer = parts.serial_layer(attention, parts.mlp(config), norm)
    return parts.decoder(config, layer, norm), WeightNames()


def olmo2(config: Config) -> Described:
    _set_olmo_defaults(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    return _olmo(config, [attention] * parts.layer_count(config))


def olmo3(config: Config) -> Described:
    _set_olmo_defaults(config)
    config.set_defaults(rope_theta=5e5, sliding_window=4096)
    stated = config.section("rope_parameters").mapping(parts.SLIDING).get("rope_theta")
    if stated is None and config.get("rope_theta") != 5e5:  # transformers would leave it at that
        config.refuse("rope_theta", "give it for each type of layer, in rope_parameters")
    attention = parts.grouped_heads(config, bias=config.flag("attention_bias"))
    full, sliding = (
        replace(attention, rope=read_layer_rope(config, attention.head_dim, kind, "rope_theta"))
        for kind in (parts.FULL, parts.SLIDING)
    )
    sliding = replace(sliding, window=config.optional_size("sliding_window"))
    slides = parts.sliding_layers(config, lambda index: (index + 1) % 4 > 0)
    return _olmo(config, [sliding if each else full for each in slides])


def _olmo(config: Config, attentions: list[AttentionSpec]) -> Described:
    norm, mlp = parts.rms_norm(config), parts.mlp(config)
    norms = BranchNorms(on_output=norm)
    layers = [
        LayerSpec(replace(attention, qk_norm=norm, qk_norm_per_head=False), mlp, norms, norms)
        for attention in attentions
    ]
    names = WeightNames(
        attention_norms=NormNames(on_output="post_attention_layernorm"),
        mlp_norms=NormNames(on_output="post_feedforward_layernorm"),
    )
    return parts.decoder(config, layers, norm), names


def _set_olmo_defaults(config: Config) -> None:
    set_llama_defaults(config)
    config.set_defaults(vocab_size=50304, rms_norm_eps=1e-5)


def set_llama_defaults(config: Config) -> None:
    parts.set_sizes(config, vocab=32000, width=4096, layers=32, heads=32, context=2048)
    config.set_defaults(
        intermediate_size=11008, hidden_act="silu", rms_norm_eps=1e-6, rope_theta=1e4
    )


def _set_mistral_defaults(config: Config) -> None:
    set_llama_defaults(config)
    config.set_defaults(
        intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072
    )
