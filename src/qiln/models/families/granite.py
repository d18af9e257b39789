"""Granite: Llama with four multipliers, and its sparse, windowed and Mamba-2 descendants."""

from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import mamba, parts
from qiln.models.config import Config
from qiln.models.families.llama import llama, set_llama_defaults
from qiln.models.names import ExpertNames, Fused, RecurrentNames, WeightNames, separate
from qiln.models.parts import Described
from qiln.models.rope import read_rope
from qiln.models.spec import AttentionSpec, ExpertsSpec, Mamba2Spec, MlpSpec, ModelSpec

_SHARED_MLP = (
    Fused("shared_mlp.input_linear", ("gate", "up")),
    *separate(down="shared_mlp.output_linear"),
)
_STORED_AS = (
    (".block_sparse_moe.input_linear.weight.", ".block_sparse_moe.experts.gate_up_proj."),
    (".block_sparse_moe.output_linear.weight.", ".block_sparse_moe.experts.down_proj."),
    (".router.layer.", ".router."),
)
_SPARSE_NAMES = WeightNames(
    recurrent=RecurrentNames("mamba", mamba.PROJECTIONS),
    fused=_SHARED_MLP,
    experts=ExpertNames(
        "block_sparse_moe.experts", router="block_sparse_moe.router", shared=_SHARED_MLP
    ),
    modules=ModuleNames(_STORED_AS, router="router"),
)


def granite(config: Config) -> Described:
    spec, names = llama(config)
    return _with_multipliers(config, spec), names


def granitemoe(config: Config) -> Described:
    _set_sparse_defaults(config)
    norm = parts.rms_norm(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    experts = parts.experts(config, "intermediate_size", renormalize=True)
    spec = parts.decoder(config, parts.serial_layer(attention, experts, norm), norm)
    return _with_multipliers(config, spec), _SPARSE_NAMES


def granite_swa(config: Config) -> Described:
    set_llama_defaults(config)
    parts.set_sizes(config, vocab=100352, width=2560, layers=24, heads=20, context=8192)
    config.set_defaults(intermediate_size=8192, num_key_value_heads=4, rms_norm_eps=1e-5)
    config.set_defaults(tie_word_embeddings=True)
    return _windowed(config, parts.mlp(config, bias=config.flag("mlp_bias"))), WeightNames()


def granitemoe_swa(config: Config) -> Described:
    _set_sparse_defaults(config)
    config.set_defaults(shared_intermediate_size=0)
    experts = parts.experts(config, "intermediate_size", renormalize=True)
    if width := config.size("shared_intermediate_size", least=0):
        experts = replace(experts, shared=MlpSpec(width, experts.activation, gated=True))
    return _windowed(config, experts), _SPARSE_NAMES


def _windowed(config: Config, mlp: MlpSpec | ExpertsSpec) -> ModelSpec:
    """Attention has sinks, and three layers of four have a window."""
    config.set_defaults(sliding_window=128)
    norm = parts.rms_norm(config)
    heads = replace(parts.grouped_heads(config, bias=config.flag("attention_bias")), sinks=True)
    sliding = parts.sliding_layers(config, lambda index: index % 4 > 0)
    thetas = config.sequence("layer_rope_theta") or [None] * len(sliding)
    if len(thetas) < len(sliding):
        config.reject("layer_rope_theta", f"a list with a number for each of {len(sliding)} layers")

    def attention(slides: bool, theta: float | None) -> AttentionSpec:
        rope = None if theta == 0 else read_rope(config, heads.head_dim, theta=theta)
        return replace(heads, rope=rope, window=config.size("sliding_window") if slides else None)

    layers = [parts.serial_layer(each, mlp, norm) for each in map(attention, sliding, thetas)]
    return _with_multipliers(config, parts.decoder(config, layers, norm))


def granitemoehybrid(config: Config) -> Described:
    _set_sparse_defaults(config)
    config.set_defaults(shared_intermediate_size=1024, mamba_expand=2, mamba_conv_bias=True)
    config.set_defaults(mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256, mamba_d_conv=4)
    config.set_spellings(layer_types=("layers_block_type", "layer_types"))
    config.require("position_embedding_type", "nope", "rope")
    config.require("normalization_function", "rmsnorm")
    norm = parts.rms_norm(config)
    attention = parts.grouped_heads(config, bias=config.flag("attention_bias"))
    if config.get("position_embedding_type") == "rope":
        attention = replace(attention, rope=read_rope(config, attention.head_dim))
    recurrent = _mamba2(config)
    kinds: dict[str, AttentionSpec | Mamba2Spec] = {
        **dict.fromkeys((parts.FULL, "attention"), attention),
        **dict.fromkeys(("linear_attention", "mamba"), recurrent),
    }
    shared = MlpSpec(config.size("shared_intermediate_size"), recurrent.activation, gated=True)
    mlp: MlpSpec | ExpertsSpec = shared
    if config.size("num_experts", least=0):
        mlp = replace(parts.experts(config, "intermediate_size", renormalize=True), shared=shared)
    firsts = parts.layer_types(config, kinds, lambda _: "mamba")
    spec = parts.decoder(config, [parts.serial_layer(first, mlp, norm) for first in firsts], norm)
    return _with_multipliers(config, spec), _SPARSE_NAMES


def _set_sparse_defaults(config: Config) -> None:
    set_llama_defaults(config)
    config.set_defaults(num_experts=8, num_experts_per_tok=2)
    config.set_spellings(num_experts=("num_local_experts",))


def _mamba2(config: Config) -> Mamba2Spec:
    width = config.size("mamba_expand") * config.size("hidden_size")
    head_dim = width // config.divisor("mamba_n_heads", width, "columns that it shares out")
    if config.get("mamba_d_head") not in (None, "auto", head_dim) or head_dim > parts.MAX_HEAD_DIM:
        expected = f"mamba_expand * hidden_size / mamba_n_heads, and at most {parts.MAX_HEAD_DIM}"
        config.reject("mamba_d_head", expected)
    return mamba.read_mamba2(config, head_dim, "hidden_act")


def _with_multipliers(config: Config, spec: ModelSpec) -> ModelSpec:
    config.set_defaults(
        embedding_multiplier=1, attention_multiplier=1, residual_multiplier=1, logits_scaling=1
    )
    scale, residual = config.number("attention_multiplier"), config.number("residual_multiplier")
    layers = (parts.with_attention(layer, scale=scale) for layer in spec.layers)
    return replace(
        spec,
        embedding=replace(spec.embedding, scale=config.number("embedding_multiplier")),
        layers=tuple(replace(layer, residual_scale=residual) for layer in layers),
        head=replace(spec.head, scale=1 / config.number("logits_scaling")),
    )
