"""Qwen 3.5 and Qwen3-Next, which have the gated delta rule."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.changes import as_convolution, reshaped
from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.common import (
    LAYERS,
    LLAMA_NAMES,
    as_logarithm,
)
from qiln.checkpoint.gguf.conversion import Config, Conversion
from qiln.tensor import Tensor, permute_columns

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
    file.change("ssm_a", as_logarithm)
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
    file.change("ssm_a", as_logarithm)
