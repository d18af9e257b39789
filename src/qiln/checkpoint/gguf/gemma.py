"""Gemma 1 to 4."""

from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.common import LAYERS, SANDWICH_NAMES, WINDOW, WINDOW_PATTERN
from qiln.checkpoint.gguf.conversion import Config, Conversion

# GGUF does not store the scale of the scores. The 27B models differ, and are known by their depth.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}

_GEMMA4_NAMES = {
    **SANDWICH_NAMES,
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_ASSISTANT_NAMES = {
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
    "masked_embd_centroids": "masked_embedding.centroids",
}


def gemma(file: Conversion) -> Config:
    config = common.llama_like(file, "gemma")
    common.lower_norm_gains(file)
    file.rename(LAYERS, common.LLAMA_NAMES)
    return config


def gemma2(file: Conversion) -> Config:
    return {
        **_sandwiched(file, "gemma2", period=2),
        "sliding_window": file.size(WINDOW, 4096),
        "attn_logit_softcapping": file.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 30.0),
    }


def gemma3(file: Conversion) -> Config:
    config = _sandwiched(file, "gemma3_text", period=6)
    window = file.get(WINDOW, int, 0)
    return {
        **config,
        "sliding_window": window or None,
        "layer_types": config["layer_types"] if window else ["full_attention"] * file.layers,
        "rope_parameters": common.rope_by_layer_type(file, config["rope_parameters"]),
        "final_logit_softcapping": file.get("final_logit_softcapping", float, None),
    }


def gemma4(file: Conversion) -> Config:
    sliding = file.pattern(WINDOW_PATTERN, 6)
    kv_heads, far = file.by_layer(common.KV_HEADS), common.head_dim(file)
    widths, near = file.by_layer("feed_forward_length"), file.size("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        file.require(key, near)
    config = {
        **common.sizes(file, "gemma4_text"),
        "rms_norm_eps": file.get(common.RMS_EPS, float),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "layer_types": common.layer_types(sliding),
        "sliding_window": file.size(WINDOW),
        "head_dim": near,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": near if slides else far, "num_key_value_heads": heads}
            for index, (slides, heads) in enumerate(zip(sliding, kv_heads, strict=True))
        },
        "attention_k_eq_v": any(
            file.has(f"blk.{index}.attn_k") and not file.has(f"blk.{index}.attn_v")
            for index, slides in enumerate(sliding)
            if not slides
        ),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", int, 0),
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", int, 0),
        "rope_parameters": common.rope_by_layer_type(file, common.proportional_rope(file)),
        "final_logit_softcapping": file.get("final_logit_softcapping", float, None),
        "enable_moe_block": file.has("ffn_gate_inp"),
    }
    if file.has("per_layer_token_embd"):
        config["vocab_size_per_layer_input"] = file.shape("per_layer_token_embd")[0]
    if config["enable_moe_block"]:
        config["num_experts"] = file.size("expert_count")
        config["top_k_experts"] = file.size("expert_used_count")
        config["moe_intermediate_size"] = file.size("expert_feed_forward_length")
        file.unstack("model.layers.{}.experts")
    file.ignore("expert_count", "expert_used_count", "expert_feed_forward_length")
    file.rename(LAYERS, _GEMMA4_NAMES)
    return config


def gemma4_assistant(file: Conversion) -> Config:
    file.rename(LAYERS, _ASSISTANT_NAMES)
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": file.size("embedding_length_out"),
        "text_config": gemma4(file),
    }


def _sandwiched(file: Conversion, family: str, period: int) -> Config:
    config = common.llama_like(file, family)
    common.lower_norm_gains(file)
    file.rename(LAYERS, SANDWICH_NAMES)
    even = config["hidden_size"] // config["num_attention_heads"]
    return {
        **config,
        "query_pre_attn_scalar": even
        if file.layers == _LAYERS_OF_27B[family]
        else config["head_dim"],
        "layer_types": common.layer_types(file.pattern(WINDOW_PATTERN, period)),
    }
