"""Nemotron-H. A block is one branch: Mamba-2, attention without positions, an MLP or experts."""

from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import mamba, parts, routing
from qiln.models.config import Config
from qiln.models.names import ExpertNames, NormNames, RecurrentNames, WeightNames, separate
from qiln.models.parts import Described
from qiln.models.spec import ExpertsSpec, LayerSpec, MlpSpec

_NAMES = WeightNames(
    embedding="embeddings",
    final_norm="norm_f",
    attention_norms=NormNames("norm"),
    q="mixer.q_proj",
    k="mixer.k_proj",
    v="mixer.v_proj",
    out="mixer.o_proj",
    recurrent=RecurrentNames("mixer", mamba.PROJECTIONS),
    mlp_norms=NormNames("norm"),
    up="mixer.up_proj",
    down="mixer.down_proj",
    experts=ExpertNames(
        "mixer.experts",
        router="mixer.gate",
        selection_bias="mixer.gate.e_score_correction_bias",
        shared=separate(up="mixer.shared_experts.up_proj", down="mixer.shared_experts.down_proj"),
        latent=separate(narrow="mixer.fc1_latent_proj", widen="mixer.fc2_latent_proj"),
    ),
    modules=ModuleNames(((".backbone.", ".model."),), passed_over=("mtp",)),
)
_LETTERS = {letter: letter for letter in "M*-E"}
_BLOCK_TYPES = {
    **dict.fromkeys(("linear_attention", "mamba"), "M"),
    **dict.fromkeys((parts.FULL, "attention"), "*"),
    "mlp": "-",
    "moe": "E",
}


def nemotron_h(config: Config) -> Described:
    _set_defaults(config)
    config.require("sliding_window")  # transformers takes it, and does not apply it
    config.require("attention_bias", False)
    pattern = _pattern(config)
    blocks = {letter: _block(config, letter) for letter in dict.fromkeys(pattern)}
    layers = [blocks[letter] for letter in pattern]
    return parts.decoder(config, layers, parts.rms_norm(config)), _NAMES


def _set_defaults(config: Config) -> None:
    config.set_defaults(vocab_size=131072, hidden_size=4096, max_position_embeddings=4096)
    config.set_defaults(num_attention_heads=32, num_key_value_heads=8, head_dim=128)
    config.set_defaults(intermediate_size=21504, hidden_act="relu2", rms_norm_eps=1e-5)
    config.set_defaults(mamba_n_heads=128, mamba_head_dim=64, mamba_n_groups=8, mamba_d_state=128)
    config.set_defaults(mamba_d_conv=4, mamba_conv_bias=True, mamba_hidden_act="silu")
    config.set_defaults(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=7688)
    config.set_defaults(moe_shared_expert_intermediate_size=7688, routed_scaling_factor=1)
    config.set_defaults(n_group=1, topk_group=1, norm_topk_prob=True)
    config.set_defaults(hybrid_override_pattern="ME*-")
    config.set_spellings(
        layer_types=("layer_types", "layers_block_type"),
        hidden_act=("mlp_hidden_act",),
        rms_norm_eps=("layer_norm_epsilon",),
        mamba_n_heads=("mamba_num_heads",),
        mamba_n_groups=("mamba_n_groups", "n_groups"),
        mamba_d_state=("ssm_state_size",),
        mamba_d_conv=("mamba_d_conv", "conv_kernel"),
        mamba_conv_bias=("mamba_conv_bias", "use_conv_bias"),
        mamba_proj_bias=("use_bias",),
        time_step_limit=("mamba_dt_limit", "time_step_limit"),
    )


def _pattern(config: Config) -> list[str]:
    """A letter for each block. `num_hidden_layers` has no say."""
    key, kinds, known = "layer_types", config.sequence("layer_types"), _BLOCK_TYPES
    if kinds is None:
        key, known = "hybrid_override_pattern", _LETTERS
        kinds = config.get(key)
    if not isinstance(kinds, str | list | tuple) or not 0 < len(kinds) <= parts.MAX_LAYERS:
        config.reject(key, f"the types of 1 to {parts.MAX_LAYERS} blocks")
    return parts.look_up_types(config, key, kinds, known)


def _block(config: Config, letter: str) -> LayerSpec:
    norm = parts.rms_norm(config)
    if letter == "*":
        return parts.serial_layer(parts.grouped_heads(config), None, norm)
    if letter == "M":
        head_dim = config.size("mamba_head_dim", most=parts.MAX_HEAD_DIM)
        return parts.serial_layer(
            mamba.read_mamba2(config, head_dim, "mamba_hidden_act"), None, norm
        )
    mlp = parts.mlp(config, gated=False, bias=config.flag("mlp_bias"))
    return parts.serial_layer(None, mlp if letter == "-" else _experts(config, mlp), norm)


def _experts(config: Config, mlp: MlpSpec) -> ExpertsSpec:
    return replace(
        routing.sigmoid_experts(config),
        gated=False,
        shared=replace(mlp, width=config.size("moe_shared_expert_intermediate_size")),
        latent_width=config.optional_size("moe_latent_size"),
        latent_bias=mlp.bias,
    )
