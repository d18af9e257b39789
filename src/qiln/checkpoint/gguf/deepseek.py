"""The architectures with DeepSeek's latent attention, or with its experts."""

from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.common import HEADS, KV_HEADS, LAYERS, LLAMA_NAMES, RMS_EPS
from qiln.checkpoint.gguf.conversion import Config, Conversion

# Ollama's blobs and older files leave out the router's groups. V2's and V3's, by their experts:
_GROUPS = {160: {"n_group": 8, "topk_group": 3}, 256: {"n_group": 8, "topk_group": 4}}

_NAMES = {
    **LLAMA_NAMES,
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    **{f"nextn.{part}": part for part in ("enorm", "hnorm", "eh_proj")},
    "nextn.shared_head_norm": "shared_head.norm",
}


def deepseek2(file: Conversion) -> Config:
    """V2, V3, GLM 4.7 Flash and Youtu. Only V3's router has biases, and Youtu has no router."""
    file.include_draft_block()
    config = _latent_with_yarn(file)
    if not file.has("ffn_gate_inp"):
        file.ignore("leading_dense_block_count", "expert_feed_forward_length")
        file.require("expert_shared_count", 0)
        config["model_type"] = "youtu"
    elif file.has("exp_probs_b"):
        config |= {"model_type": "deepseek_v3", **_experts(file, common.SIGMOID)}
    else:
        file.require("expert_weights_norm", False)
        config |= _experts(file, common.SOFTMAX)
    if not file.states("expert_group_count"):
        config |= _GROUPS.get(config.get("n_routed_experts", 0), {})
    if config["model_type"] == "deepseek_v2":
        config["topk_method"] = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    file.rename(LAYERS, _NAMES)
    return config


def mistral4(file: Conversion) -> Config:
    """The converter leaves out how queries grow, which is as in the only published model."""
    config = {**_latent_with_yarn(file), **_experts(file, common.SOFTMAX), "model_type": "mistral4"}
    beta = file.get("attention.temperature_scale", float, 0.1)
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    file.rename(LAYERS, _NAMES)
    return {
        "model_type": "mistral3",
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": config,
    }


def minicpm3(file: Conversion) -> Config:
    """The file leaves out the three multipliers, which are those of the only published model."""
    config = {**_latent(file), "model_type": "minicpm3"}
    rope: Config = {"rope_theta": file.get("rope.freq_base", float, 1e4)}
    config["rope_parameters"] = rope
    if file.has("rope_factors_long"):
        rope |= {f"{k}_factor": file.factors(f"rope_factors_{k}") for k in ("short", "long")}
        rope["rope_type"] = "longrope"
    file.rename(LAYERS, _NAMES)
    return config


def glm4_moe(file: Conversion) -> Config:
    file.include_draft_block()
    file.ignore("rope.dimension_sections")  # text has the same position in every section
    config = {**common.llama_like(file, "glm4_moe"), **_experts(file, common.SIGMOID)}
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    config |= {"attention_bias": file.has("attn_q.bias"), "use_qk_norm": file.has("attn_q_norm")}
    file.rename(LAYERS, _NAMES)
    return config


def _latent_with_yarn(file: Conversion) -> Config:
    file.require("rope.scaling.attn_factor", 1.0)
    config = _latent(file)
    rope = common.rope(file, size=config["qk_rope_head_dim"])
    if "mscale_all_dim" in rope:  # the converter stores a tenth of it, and no mscale
        rope["mscale"] = rope["mscale_all_dim"] = 10 * rope["mscale_all_dim"]
    return {**config, "rope_parameters": rope}


def _latent(file: Conversion) -> Config:
    """Newer files state the sizes of the one shared head, and the true ones beside them."""
    heads, rotary = file.size(HEADS), file.size("rope.dimension_count")
    file.require(KV_HEADS, 1, heads)
    file.ignore("attention.key_length", "attention.value_length")
    suffix = "_mla" if file.states("attention.key_length_mla") else ""
    if file.has("attn_kv_b"):  # some files repeat it, in halves
        file.drop("attn_k_b", "attn_v_b")
    return {
        **common.sizes(file, "deepseek_v2"),
        "rms_norm_eps": file.get(RMS_EPS, float),
        "intermediate_size": file.size("feed_forward_length"),
        "attention_bias": file.has("attn_output.bias"),
        "mlp_bias": file.has("ffn_down.bias") or file.has("ffn_down_shexp.bias"),
        "q_lora_rank": file.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": file.size(f"attention.key_length{suffix}") - rotary,
        "v_head_dim": file.get(
            f"attention.value_length{suffix}", int, file.size("embedding_length") // heads
        ),
    }


def _experts(file: Conversion, scoring: int) -> Config:
    file.require("expert_gating_func", scoring)
    file.ignore("leading_dense_block_count")  # 0, if the config had mlp_layer_types instead
    config = {
        "first_k_dense_replace": sum(file.has(f"blk.{n}.ffn_down") for n in range(file.layers)),
        "n_routed_experts": file.size("expert_count"),
        "num_experts_per_tok": file.size("expert_used_count"),
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
        "n_shared_experts": file.size("expert_shared_count"),
        "norm_topk_prob": file.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": file.get("expert_weights_scale", float, 1.0),
        "n_group": file.get("expert_group_count", int, 0) or 1,
        "topk_group": file.get("expert_group_used_count", int, 0) or 1,
        "num_nextn_predict_layers": file.get("nextn_predict_layers", int, 0),
    }
    file.unstack("model.layers.{}.mlp.experts")
    return config
