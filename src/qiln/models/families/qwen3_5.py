"""Qwen3-Next and Qwen 3.5: three layers of the gated delta rule to one of gated attention."""

from collections.abc import Mapping
from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.families.qwen import with_dense_layers
from qiln.models.names import DraftNames, ExpertNames, Fused, RecurrentNames, WeightNames, separate
from qiln.models.parts import Described
from qiln.models.rope import MROPE_KEYS, read_rope
from qiln.models.spec import (
    AttentionSpec,
    DeltaRuleSpec,
    DraftSpec,
    ExpertsSpec,
    MlpSpec,
    NormSpec,
    RecurrentSpec,
)
from qiln.models.wrappers import WRAPPED

_RECURRENT = RecurrentNames(
    "linear_attn",
    (
        Fused("in_proj_qkv"),
        *separate(z="in_proj_z", a="in_proj_a", b="in_proj_b", out="out_proj"),
    ),
)
_SHARED_EXPERT = separate(
    gate="mlp.shared_expert.gate_proj",
    up="mlp.shared_expert.up_proj",
    down="mlp.shared_expert.down_proj",
    scale="mlp.shared_expert_gate",
)
_DRAFT = DraftNames(
    owner="mtp",
    embedding_norm="mtp.pre_fc_norm_embedding",
    state_norm="mtp.pre_fc_norm_hidden",
    project_in="mtp.fc",
    layers="mtp.layers",
    final_norm="mtp.norm",
)


def qwen3_5_text(config: Config) -> Described:
    set_defaults(config)
    return _hybrid(config, parts.mlp(config))


def qwen3_5_moe_text(config: Config) -> Described:
    set_defaults(config)
    config.set_defaults(hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2)
    config.set_defaults(moe_intermediate_size=512, shared_expert_intermediate_size=512)
    config.set_defaults(num_experts=256, num_experts_per_tok=8)
    config.require("mlp_only_layers", [])
    config.require("norm_topk_prob", True)
    return _hybrid(config, experts(config, renormalize=True))


def qwen3_next(config: Config) -> Described:
    set_defaults(config)
    config.set_defaults(vocab_size=151936, hidden_size=2048, num_hidden_layers=48)
    config.set_defaults(intermediate_size=5632, num_key_value_heads=2, decoder_sparse_step=1)
    config.set_defaults(moe_intermediate_size=512, shared_expert_intermediate_size=512)
    config.set_defaults(num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)
    mlp: MlpSpec | ExpertsSpec = parts.mlp(config)
    if config.size("num_experts", least=0):
        mlp = experts(config, renormalize=config.flag("norm_topk_prob"))
    spec, names = _hybrid(config, mlp)
    heads = config.size("linear_num_key_heads")
    projections = (
        Fused("in_proj_qkvz", ("q", "k", "v", "z"), groups=heads),
        Fused("in_proj_ba", ("b", "a"), groups=heads),
        *separate(out="out_proj"),
    )
    names = replace(names, recurrent=replace(_RECURRENT, projections=projections))
    return with_dense_layers(config, spec), names


def qwen3_5_mtp(config: Config) -> Described:
    """The draft head alone, with a copy of the vocabulary's weights."""
    text = config.section("text_config")
    spec, names = (qwen3_5_moe_text if text.get("num_experts") else qwen3_5_text)(text)
    if spec.draft is None:
        text.reject("mtp_num_hidden_layers", "1 or more in a draft head")
    modules = replace(names.modules, passed_over=("mtp", "norm"))
    return replace(spec, layers=()), replace(names, modules=modules)


def experts(config: Config, *, renormalize: bool) -> ExpertsSpec:
    routed = parts.experts(config, "moe_intermediate_size", renormalize=renormalize)
    shared = MlpSpec(config.size("shared_expert_intermediate_size"), routed.activation, gated=True)
    return replace(routed, shared=shared, shared_gate=True)


def set_defaults(config: Config) -> None:
    parts.set_sizes(config, vocab=248320, width=4096, layers=32, heads=16, context=32768)
    config.set_defaults(intermediate_size=12288, num_key_value_heads=4, head_dim=256)
    config.set_defaults(hidden_act="silu", rms_norm_eps=1e-6, full_attention_interval=4)
    config.set_defaults(rope_theta=1e4, partial_rotary_factor=0.25, linear_conv_kernel_dim=4)
    config.set_defaults(linear_num_key_heads=16, linear_num_value_heads=32)
    config.set_defaults(linear_key_head_dim=128, linear_value_head_dim=128)


def _hybrid(config: Config, mlp: MlpSpec | ExpertsSpec) -> Described:
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "swish", "silu")
    norm = replace(parts.rms_norm(config), gain_offset=1.0)
    attention = gated_attention(config, norm)
    kinds: dict[str, AttentionSpec | RecurrentSpec] = {
        parts.FULL: attention,
        "linear_attention": delta_rule(config),
    }
    layers = [parts.serial_layer(first, mlp, norm) for first in by_layer_type(config, kinds)]
    spec = parts.decoder(config, layers, norm)
    config.set_defaults(mtp_num_hidden_layers=1)
    if config.get("mtp_num_hidden_layers") and not config.get("mtp_use_dedicated_embeddings"):
        draft = DraftSpec((parts.serial_layer(attention, mlp, norm),), norm, input_norm=norm)
        spec = replace(spec, draft=draft)
    return spec, hybrid_names(attention)


def gated_attention(config: Config, norm: NormSpec) -> AttentionSpec:
    attention = parts.grouped_heads(config, bias=config.flag("attention_bias"))
    rope = read_rope(config, attention.head_dim, partial=True, own_keys=MROPE_KEYS)
    return replace(attention, qk_norm=norm, rope=rope, output_gate="column")


def by_layer_type(config: Config, kinds: Mapping[str, parts.T]) -> list[parts.T]:
    period = config.size("full_attention_interval")
    return parts.layer_types(
        config, kinds, lambda index: "linear_attention" if (index + 1) % period else parts.FULL
    )


def hybrid_names(attention: AttentionSpec) -> WeightNames:
    return WeightNames(
        fused=(Fused("self_attn.q_proj", ("q", "output_gate"), groups=attention.heads),),
        recurrent=_RECURRENT,
        draft=_DRAFT,
        experts=ExpertNames(shared=_SHARED_EXPERT),
        modules=ModuleNames(WRAPPED, passed_over=("visual", "mtp")),
    )


def delta_rule(config: Config) -> DeltaRuleSpec:
    value_heads = config.size("linear_num_value_heads", most=parts.MAX_HEADS)
    return DeltaRuleSpec(
        key_heads=config.divisor("linear_num_key_heads", value_heads, "value heads"),
        value_heads=value_heads,
        key_dim=config.size("linear_key_head_dim", most=parts.MAX_HEAD_DIM),
        value_dim=config.size("linear_value_head_dim", most=parts.MAX_HEAD_DIM),
        kernel=config.size("linear_conv_kernel_dim", least=2, most=parts.MAX_KERNEL),
        activation=config.choice("hidden_act", parts.ACTIVATIONS),
        norm=parts.rms_norm(config),  # the only one whose gain is stored as it is
    )
