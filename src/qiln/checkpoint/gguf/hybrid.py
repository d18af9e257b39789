"""The architectures that have recurrent layers, and their relatives."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.common import KV_HEADS, LAYERS, LLAMA_NAMES, RMS_EPS
from qiln.checkpoint.gguf.conversion import Config, Conversion, flattened, mapped, reshaped
from qiln.tensor import Tensor, permute_columns

_SIGMOID = 2  # as `expert_gating_func`
# The converter copies these from a config's defaults, though the model has no experts.
_EXPERT_SETTINGS = (
    "expert_count",
    "expert_used_count",
    "expert_group_count",
    "expert_group_used_count",
    "expert_shared_feed_forward_length",
)

QWEN35_NAMES = {
    **LLAMA_NAMES,
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_QWEN35_DRAFT_NAMES = {
    "nextn.enorm": "nextn.pre_fc_norm_embedding",
    "nextn.hnorm": "nextn.pre_fc_norm_hidden",
    "nextn.eh_proj": "nextn.fc",
    "nextn.shared_head_norm": "nextn.norm",
}
_LFM2_NAMES = {
    **LLAMA_NAMES,
    "token_embd_norm": "model.embedding_norm",
    "output_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_LFM3_NAMES = {
    **_LFM2_NAMES,
    **{name: LLAMA_NAMES[name] for name in ("attn_output", "attn_q_norm", "attn_k_norm")},
    "attn_gate": "self_attn.gate_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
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

as_convolution = reshaped(lambda shape: (shape[0], 1, *shape[1:]))
_as_logarithm = mapped(lambda decay: np.log(-decay))  # the converter stores -exp(A_log)


def qwen35(file: Conversion) -> Config:
    file.include_draft_block()
    _restore_delta_rule(file)
    return _qwen35(file)


def qwen3_next(file: Conversion) -> Config:
    """With its projections apart, as the converter has begun to make them, it is Qwen 3.5."""
    file.include_draft_block()
    key_heads, heads = file.size("ssm.group_count"), file.size("ssm.time_step_rank")
    keys, values = key_heads * file.size("ssm.state_size"), file.size("ssm.inner_size")

    def ungrouped(*sizes: int) -> Callable[[int], NDArray[np.int64]]:
        ends = np.cumsum(sizes[:-1]) // key_heads
        return lambda rows: np.concatenate(
            np.split(np.arange(rows).reshape(key_heads, -1), ends, axis=1), axis=None
        )

    file.reorder("ssm_in", ungrouped(keys, keys, values, values))
    file.split("ssm_in", {"attn_qkv": 2 * keys + values, "attn_gate": values})
    file.split("attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values})
    file.reorder("ssm_ba", ungrouped(heads, heads))
    file.split("ssm_ba", {"ssm_beta": heads, "ssm_alpha": heads})
    file.change("ssm_conv1d", as_convolution)
    file.change("ssm_a", _as_logarithm)
    return _qwen35(file)


def _qwen35(file: Conversion) -> Config:
    only_drafts = file.has("nextn.eh_proj") and not file.has("blk.0.attn_norm")
    sparse = file.has("ffn_gate_inp")
    file.ignore("rope.dimension_sections")  # text has the same position in every section
    period = file.size("full_attention_interval", 4)
    heads = file.size("ssm.time_step_rank")
    config = {
        **common.grouped(file, "qwen3_5_moe_text" if sparse else "qwen3_5_text"),
        "rope_parameters": {"partial_rotary_factor": 1.0, **common.rope(file)},
        "layer_types": common.layer_types(
            file.pattern("attention.recurrent_layers", period), "linear_attention"
        ),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.size("ssm.inner_size") // heads,
    }
    if sparse:
        file.ignore("feed_forward_length")
        config["num_experts"], config["num_experts_per_tok"] = common.experts(file).values()
        config["moe_intermediate_size"] = file.size("expert_feed_forward_length")
        config["shared_expert_intermediate_size"] = file.size("expert_shared_feed_forward_length")
        file.change("ffn_gate_inp_shexp", reshaped(lambda shape: (1, int(np.prod(shape)))))
        file.unstack("model.layers.{}.mlp.experts")
    else:
        config["intermediate_size"] = file.size("feed_forward_length")
    common.lower_norm_gains(file, but="ssm_norm")
    file.rename(LAYERS, QWEN35_NAMES | _QWEN35_DRAFT_NAMES)
    file.move(f"{LAYERS}.{file.layers}.nextn.", "mtp.")
    file.move(f"{LAYERS}.{file.layers}.", "mtp.layers.0.")
    return {"model_type": "qwen3_5_mtp", "text_config": config} if only_drafts else config


def _restore_delta_rule(file: Conversion) -> None:
    """The converter deals the value heads out among the key heads, where they were consecutive."""
    key_heads, heads = file.size("ssm.group_count"), file.size("ssm.time_step_rank")
    keys, values = 2 * key_heads * file.size("ssm.state_size"), file.size("ssm.inner_size")
    file.split("attn_qkv_gate", {"attn_qkv": keys + values, "attn_gate": values})
    file.split("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})

    def order(rows: int) -> NDArray[np.int64]:
        return np.arange(rows).reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).ravel()

    def after_keys(rows: int) -> NDArray[np.int64]:
        return np.concatenate([np.arange(min(keys, rows)), keys + order(rows - keys)])

    def by_column(weight: Tensor) -> Tensor:
        if weight.shape[-1] % heads:
            file.reject_shape(weight)
        return permute_columns(weight, order(weight.shape[-1]))

    if heads % key_heads:
        file.refuse("ssm.group_count")
    if heads != key_heads:
        for module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            file.reorder(module, order)
        for module in ("attn_qkv", "ssm_conv1d"):
            file.reorder(module, after_keys)
        file.change("ssm_out", by_column)
    file.change("ssm_conv1d", as_convolution)
    file.change("ssm_a", _as_logarithm)


def lfm2(file: Conversion) -> Config:
    config = {
        **_convolutional(file, "lfm2"),
        "block_auto_adjust_ff_dim": False,
        "rope_parameters": common.rope(file),
    }
    if file.has("ffn_gate_inp"):
        file.require("expert_gating_func", _SIGMOID)
        config["model_type"], config["use_expert_bias"] = "lfm2_moe", file.has("exp_probs_b")
        config["num_experts"], config["num_experts_per_tok"] = common.experts(file).values()
        config["moe_intermediate_size"] = file.size("expert_feed_forward_length")
        config["num_dense_layers"] = file.get("leading_dense_block_count", int, 0)
        file.unstack("model.layers.{}.feed_forward.experts", "w1", "w3", "w2")
    file.rename(LAYERS, _LFM2_NAMES)
    return config


def lfm3(file: Conversion) -> Config:
    config = _convolutional(file, "lfm3")
    kinds = zip(config["layer_types"], file.pattern(common.WINDOW_PATTERN, 1), strict=True)
    config.update(
        layer_types=["sliding_attention" if slides else kind for kind, slides in kinds],
        sliding_window=file.size(common.WINDOW),
        rope_parameters=common.rope_by_layer_type(file, common.proportional_rope(file)),
        use_sandwich_norm=file.has("post_ffw_norm"),
        use_attention_gate=file.has("attn_gate"),
    )
    file.rename(LAYERS, _LFM3_NAMES)
    return config


def _convolutional(file: Conversion, family: str) -> Config:
    common.split_qkv(file)
    file.change("shortconv.conv.weight", as_convolution)
    return {
        **common.grouped(file, family),
        "norm_eps": file.get(RMS_EPS, float),
        "intermediate_size": file.size("feed_forward_length"),
        "conv_bias": file.has("shortconv.in_proj.bias"),
        "conv_L_cache": file.size("shortconv.l_cache"),
        "layer_types": common.layer_types((not n for n in file.by_layer(KV_HEADS)), "conv"),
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
        file.require("expert_gating_func", _SIGMOID)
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
    file.change("ssm_a", _as_logarithm)
    file.change("ssm_conv1d.weight", as_convolution)
    heads = file.size("ssm.time_step_rank")
    rest = (file.size(f"ssm.{key}") for key in ("state_size", "group_count", "conv_kernel"))
    biases = file.has("ssm_conv1d.bias"), file.has("ssm_in.bias")
    return heads, file.size("ssm.inner_size") // heads, *rest, *biases
