"""Nemotron-H and Granite 4, which have Mamba-2 layers, and the other Granites."""

from qiln.checkpoint.changes import as_convolution, flattened
from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.common import (
    KV_HEADS,
    LAYERS,
    LLAMA_NAMES,
    RMS_EPS,
    SIGMOID,
    as_logarithm,
)
from qiln.checkpoint.gguf.conversion import Config, Conversion

# The converter copies these from a config's defaults, though the model has no experts.
_EXPERT_SETTINGS = (
    "expert_count",
    "expert_used_count",
    "expert_group_count",
    "expert_group_used_count",
    "expert_shared_feed_forward_length",
)
_MAMBA_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_GRANITE_NAMES = {
    **LLAMA_NAMES,
    **{old: f"mamba.{new}" for old, new in _MAMBA_NAMES.items()},
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_up": "shared_mlp.input_linear",
    "ffn_down_shexp": "shared_mlp.output_linear",
}
_NEMOTRON_NAMES = {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
    "attn_norm": "norm",
    **{old: f"mixer.{new}" for old, new in _MAMBA_NAMES.items()},
    **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
    "attn_output": "mixer.o_proj",
    **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_shexp": f"mixer.shared_experts.{part}_proj" for part in ("up", "down")},
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}


def _any_granite(file: Conversion) -> Config:
    sparse = file.has("ffn_gate_inp")
    config = {
        **common.llama_like(file, "granitemoe" if sparse else "granite"),
        "mlp_bias": file.has("ffn_down.bias"),
        "logits_scaling": file.get("logit_scale", float, 1.0),
        "residual_multiplier": file.get("residual_scale", float, 1.0),
        "embedding_multiplier": file.get("embedding_scale", float, 1.0),
        "attention_multiplier": file.get("attention.scale", float, common.head_dim(file) ** -0.5),
        **(common.experts(file) if sparse else {"num_local_experts": 0}),
    }
    file.ignore(*_EXPERT_SETTINGS)
    common.unpermute_qk(file)
    file.unstack("model.layers.{}.block_sparse_moe.experts")
    return config


def granite_swa(file: Conversion) -> Config:
    config = _any_granite(file)
    config["model_type"] += "_swa"
    config["sliding_window"] = file.size(common.WINDOW)
    config["layer_types"] = common.layer_types(file.by_layer(common.WINDOW_PATTERN))
    if file.states("attention.rope_pattern"):
        theta, rotating = config["rope_parameters"]["rope_theta"], "attention.rope_pattern"
        config["layer_rope_theta"] = [theta if each else 0 for each in file.by_layer(rotating)]
    if file.has("ffn_up_shexp"):  # which holds the gate's rows too
        config["shared_intermediate_size"] = file.shape("ffn_up_shexp")[0] // 2
    own = {"attn_sinks.weight": "self_attn.sinks", "ffn_up_shexp": "shared_mlp.input_linear"}
    file.rename(LAYERS, _GRANITE_NAMES | own)
    return config


def granite(file: Conversion) -> Config:
    """A hybrid without Mamba layers is stored as a plain Granite, with the hybrid's settings."""
    sparse, hybrid = file.has("ffn_gate_inp"), file.states("ssm.state_size")
    config, names = _any_granite(file), _GRANITE_NAMES
    if hybrid or file.has("ffn_up_shexp"):
        shared = "_shexp" if sparse else ""
        rotating = file.get("rope.scaling.finetuned", bool, True)
        config["model_type"] = "granitemoehybrid"
        config["shared_intermediate_size"] = file.shape(f"ffn_up{shared}")[0]
        config["position_embedding_type"] = "rope" if rotating else "nope"
        config["layer_types"] = ["attention" if n else "mamba" for n in file.by_layer(KV_HEADS)]
        file.join(f"ffn_gate{shared}", f"ffn_up{shared}", "ffn_gate_up")
        names = {**names, "ffn_down": "shared_mlp.output_linear"}
    else:
        file.require("rope.scaling.finetuned", True)
    if hybrid:
        keys = "n_heads", "d_head", "d_state", "n_groups", "d_conv", "conv_bias", "proj_bias"
        config.update(zip((f"mamba_{key}" for key in keys), _mamba(file), strict=True))
        config["mamba_expand"] = file.size("ssm.inner_size") // config["hidden_size"]
    file.rename(LAYERS, names)
    return config


def nemotron_h(file: Conversion) -> Config:
    sparse, widths = file.has("ffn_gate_inp"), file.by_layer("feed_forward_length")
    blocks = zip(file.by_layer(KV_HEADS), widths, strict=True)
    file.ignore("rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned")  # it has none
    epsilon = file.get(common.LAYER_EPS, float, None) or file.get(RMS_EPS, float)
    file.ignore(RMS_EPS)
    keys = "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"
    config = {
        **common.sizes(file, "nemotron_h"),
        **dict(zip((*keys, "use_conv_bias", "use_bias"), _mamba(file), strict=True)),
        "num_key_value_heads": common.kv_heads(file),
        "head_dim": common.head_dim(file),
        "layer_norm_epsilon": epsilon,
        "intermediate_size": max(widths),
        "hybrid_override_pattern": "".join(
            "*" if heads else "M" if not width else "E" if sparse else "-"
            for heads, width in blocks
        ),
    }
    if sparse:
        file.ignore("expert_shared_count")
        file.require("expert_gating_func", SIGMOID)
        config.update(
            n_routed_experts=file.size("expert_count"),
            num_experts_per_tok=file.size("expert_used_count"),
            moe_intermediate_size=file.size("expert_feed_forward_length"),
            moe_shared_expert_intermediate_size=file.size("expert_shared_feed_forward_length"),
            moe_latent_size=file.get("moe_latent_size", int, None),
            norm_topk_prob=file.get("expert_weights_norm", bool, False),
            routed_scaling_factor=file.get("expert_weights_scale", float, 1.0),
            n_group=file.size("expert_group_count", 1),
            topk_group=file.size("expert_group_used_count", 1),
        )
        file.unstack("backbone.layers.{}.mixer.experts")
    file.ignore(*_EXPERT_SETTINGS)
    common.split_qkv(file)
    common.unpermute_qk(file)
    file.rename("backbone.layers", _NEMOTRON_NAMES)
    return config


def _mamba(file: Conversion) -> tuple[int, ...]:
    """Restores the tensors. Returns the heads, their width, the state's size, the groups, the
    kernel's length, and whether the convolution and the projections have biases."""
    for vector in ("ssm_a", "ssm_d", "ssm_norm"):
        file.change(vector, flattened)
    file.change("ssm_a", as_logarithm)
    file.change("ssm_conv1d.weight", as_convolution)
    heads = file.size("ssm.time_step_rank")
    rest = (file.size(f"ssm.{key}") for key in ("state_size", "group_count", "conv_kernel"))
    biases = file.has("ssm_conv1d.bias"), file.has("ssm_in.bias")
    return heads, file.size("ssm.inner_size") // heads, *rest, *biases
