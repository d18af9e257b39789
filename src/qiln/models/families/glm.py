"""GLM 4.5 and MiniCPM 5: plain attention, a few dense layers, then DeepSeek V3's experts."""

from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts, routing
from qiln.models.config import Config
from qiln.models.names import Fused, WeightNames
from qiln.models.parts import Described
from qiln.models.spec import ExpertsSpec


def glm4_moe(config: Config) -> Described:
    parts.set_sizes(config, vocab=151552, width=4096, layers=46, heads=96, context=131072)
    config.set_defaults(intermediate_size=10944, num_key_value_heads=8, rms_norm_eps=1e-5)
    config.set_defaults(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1408)
    config.set_defaults(routed_scaling_factor=1, rope_theta=1e4, partial_rotary_factor=0.5)
    experts, norm, count = _experts(config), parts.rms_norm(config), parts.layer_count(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"), partial=True)
    qk_norm = norm if config.flag("use_qk_norm") else None
    attention = replace(attention, out_bias=False, qk_norm=qk_norm)
    dense, dense_layers = parts.mlp(config), config.size("first_k_dense_replace", least=0)
    layers = [
        parts.serial_layer(attention, dense if index < dense_layers else experts, norm)
        for index in range(count)
    ]
    model = parts.decoder(config, layers, norm)
    return routing.with_draft_layer(config, model, parts.serial_layer(attention, experts, norm))


def minicpm5_moe(config: Config) -> Described:
    parts.set_sizes(config, vocab=130560, width=2048, layers=28, heads=32, context=524288)
    config.set_defaults(intermediate_size=8192, num_key_value_heads=2, head_dim=128)
    config.set_defaults(num_experts=160, num_experts_per_tok=16, moe_intermediate_size=512)
    config.set_defaults(routed_scaling_factor=3.66, rope_theta=5e6, rms_norm_eps=1e-6)
    config.require("use_gated_attention", True)
    experts, norm = _experts(config), parts.rms_norm(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    attention = replace(attention, output_gate="column")
    mlps = parts.dense_or_sparse(config, experts, config.size("first_k_dense_replace", least=0))
    names = WeightNames(
        fused=(Fused("self_attn.q_gate_proj", ("q", "output_gate"), groups=attention.heads),),
        experts=routing.EXPERT_NAMES,
        modules=ModuleNames(((".self_attn.q_proj.", ".self_attn.q_gate_proj."),)),
    )
    layers = [parts.serial_layer(attention, mlp, norm) for mlp in mlps]
    return parts.decoder(config, layers, norm), names


def _experts(config: Config) -> ExpertsSpec:
    config.set_defaults(hidden_act="silu", n_shared_experts=1, first_k_dense_replace=1)
    config.set_defaults(n_group=1, topk_group=1, norm_topk_prob=True)
    return routing.with_shared_experts(config, routing.sigmoid_experts(config))
