"""Phi 1 and 2 ("phi"), and Phi 3 and 4 ("phi3")."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import Fused, WeightNames
from qiln.models.parts import Described
from qiln.models.rope import read_rope


def phi(config: Config) -> Described:
    parts.set_sizes(config, vocab=51200, width=2048, layers=24, heads=32, context=2048)
    config.set_defaults(intermediate_size=8192, hidden_act="gelu_new", layer_norm_eps=1e-5)
    config.set_defaults(rope_theta=1e4, partial_rotary_factor=0.5)
    norm = parts.layer_norm(config, "layer_norm_eps")
    attention = parts.rotary_attention(config, bias=True, partial=True)
    if config.flag("qk_layernorm"):
        attention = replace(attention, qk_norm=norm)
    layer = parts.parallel_layer(attention, parts.mlp(config, gated=False, bias=True), norm)
    names = WeightNames(
        final_norm="final_layernorm",
        out="self_attn.dense",
        q_norm="self_attn.q_layernorm",
        k_norm="self_attn.k_layernorm",
        up="mlp.fc1",
        down="mlp.fc2",
    )
    return parts.decoder(config, layer, norm, head_bias=True), names


def phi3(config: Config) -> Described:
    parts.set_sizes(config, vocab=32064, width=3072, layers=32, heads=32, context=4096)
    config.set_defaults(intermediate_size=8192, hidden_act="silu", rms_norm_eps=1e-5)
    config.set_defaults(rope_theta=1e4, original_max_position_embeddings=4096)
    norm = parts.rms_norm(config)
    attention = parts.grouped_heads(config)
    early_names = {"su": "longrope", "yarn": "longrope"}
    rope = read_rope(config, attention.head_dim, partial=True, type_names=early_names)
    attention = replace(attention, rope=rope, window=config.optional_size("sliding_window"))
    layer = parts.serial_layer(attention, parts.mlp(config), norm)
    fused = Fused("self_attn.qkv_proj"), Fused("mlp.gate_up_proj", ("gate", "up"))
    return parts.decoder(config, layer, norm), WeightNames(fused=fused)
