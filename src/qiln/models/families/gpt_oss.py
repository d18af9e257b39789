"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import ExpertNames, WeightNames
from qiln.models.parts import Described
from qiln.models.rope import set_default_rope


def gpt_oss(config: Config) -> Described:
    parts.set_sizes(config, vocab=201088, width=2880, layers=36, heads=64, context=131072)
    config.set_defaults(intermediate_size=2880, num_key_value_heads=8, head_dim=64)
    config.set_defaults(num_experts=128, num_experts_per_tok=4, hidden_act="silu")
    config.set_defaults(swiglu_limit=7, swiglu_alpha=1.702, rms_norm_eps=1e-5)
    config.set_defaults(rope_theta=150000, sliding_window=128, attention_bias=True)
    config.set_spellings(num_experts=("num_experts", "num_local_experts"))
    set_default_rope(
        config, rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096
    )
    norm = parts.rms_norm(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    experts = parts.experts(config, "intermediate_size", renormalize=True)
    clamp = config.number("swiglu_limit"), config.number("swiglu_alpha")
    layer = parts.serial_layer(
        replace(attention, sinks=True), replace(experts, bias=True, clamp=clamp), norm
    )
    window = config.optional_size("sliding_window")
    sliding = parts.sliding_layers(config, lambda index: index % 2 == 0)
    layers = [parts.with_window(layer, window if slides else None) for slides in sliding]
    names = WeightNames(
        experts=ExpertNames(router="mlp.router", transposed=True),
        modules=ModuleNames(router="router", interleaved=True),
    )
    return parts.decoder(config, layers, norm), names
