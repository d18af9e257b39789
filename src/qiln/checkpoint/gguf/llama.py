"""The architectures with Llama's names for their weights."""

from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.common import LAYERS, LLAMA_NAMES, WINDOW, WINDOW_PATTERN
from qiln.checkpoint.gguf.conversion import Config, Conversion


def llama(file: Conversion) -> Config:
    """Mistral and Mixtral are stored under this name too."""
    config = _permuted(file, "llama")
    if not file.get("expert_count", int, 0):
        file.require("expert_used_count", 0)
        return config
    file.rename(LAYERS, {"ffn_gate_inp": "block_sparse_moe.gate"})
    file.unstack("model.layers.{}.block_sparse_moe.experts", "w1", "w3", "w2")
    return {**config, "model_type": "mixtral", **common.experts(file)}


def mistral3(file: Conversion) -> Config:
    config = _permuted(file, "mistral")
    if beta := file.get("attention.temperature_scale", float, 0.0):
        config["model_type"] = "ministral3"
        config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return {**config, "sliding_window": None}


def smollm3(file: Conversion) -> Config:
    rotating = file.pattern("attention.rope_pattern", 4)
    return {**_permuted(file, "smollm3"), "no_rope_layers": list(map(int, rotating))}


def qwen2(file: Conversion) -> Config:
    return _plain(file, "qwen2")


def qwen3(file: Conversion) -> Config:
    return _plain(file, "qwen3")


def qwen3_moe(file: Conversion) -> Config:
    file.rename(LAYERS, {"ffn_gate_inp": "mlp.gate"})
    file.unstack("model.layers.{}.mlp.experts")
    file.require("expert_shared_feed_forward_length", 0)
    width = file.size("expert_feed_forward_length")
    sparse = {**common.experts(file), "moe_intermediate_size": width, "norm_topk_prob": True}
    return {**_plain(file, "qwen3_moe"), **sparse}


def mellum(file: Conversion) -> Config:
    config = {**qwen3_moe(file), "model_type": "mellum"}
    config["norm_topk_prob"] = file.get("expert_weights_norm", bool, True)
    full = config["rope_parameters"]
    config["rope_parameters"] = common.rope_by_layer_type(file, full, full["rope_theta"])
    if file.get(WINDOW, int, 0):
        config["sliding_window"] = file.size(WINDOW)
        config["layer_types"] = common.layer_types(file.pattern(WINDOW_PATTERN, 4))
    return config


def qwen2_vl(file: Conversion) -> Config:
    file.ignore("rope.dimension_sections")  # text has the same position in every section
    return qwen2(file)


def qwen3_vl(file: Conversion) -> Config:
    file.ignore("rope.dimension_sections", "n_deepstack_layers")  # only pictures need them
    return qwen3_moe(file) if file.has("ffn_gate_inp") else qwen3(file)


def bitnet(file: Conversion) -> Config:
    """The file names no activation. llama.cpp takes SiLU, which the first of these models have."""
    config = {**common.llama_like(file, "bitnet"), "hidden_act": "silu"}
    norms = {"attn_sub_norm": "self_attn.attn_sub_norm", "ffn_sub_norm": "mlp.ffn_sub_norm"}
    file.rename(LAYERS, LLAMA_NAMES | norms)
    return config


def olmo2(file: Conversion) -> Config:
    """OLMo 3 is the one with windows."""
    config = common.llama_like(file, "olmo2")
    file.rename(LAYERS, common.SANDWICH_NAMES)
    if not file.get(WINDOW, int, 0):
        return config
    full = config["rope_parameters"]
    if file.states("rope.scaling.attn_factor"):  # its converters store YaRN's whole scale here
        full["attention_factor"] = file.get("rope.scaling.attn_factor", float)
    return {
        **config,
        "model_type": "olmo3",
        "sliding_window": file.size(WINDOW),
        "layer_types": common.layer_types(file.pattern(WINDOW_PATTERN, 4)),
        "rope_parameters": common.rope_by_layer_type(file, full, full["rope_theta"]),
    }


def phi3(file: Conversion) -> Config:
    config = {
        **common.grouped(file, "phi3"),
        "intermediate_size": file.size("feed_forward_length"),
        "original_max_position_embeddings": file.size(
            common.ORIGINAL_CONTEXT, file.size("context_length")
        ),
        "rope_parameters": common.rope(file),
        "sliding_window": file.get(WINDOW, int, 0) or None,
    }
    fused = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    file.rename(LAYERS, {**LLAMA_NAMES, **fused})
    return config


def gpt_oss(file: Conversion) -> Config:
    config = {
        **common.llama_like(file, "gpt_oss"),
        **common.experts(file),
        "intermediate_size": file.size("expert_feed_forward_length"),
        "sliding_window": file.size(WINDOW),
        "layer_types": common.layer_types(file.pattern(WINDOW_PATTERN, 2)),
    }
    if config["rope_parameters"]["rope_type"] == "yarn":  # the first files leave this out
        config["rope_parameters"].setdefault("truncate", False)
    file.unstack("model.layers.{}.mlp.experts")
    names = {
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
    }
    file.rename(LAYERS, {**LLAMA_NAMES, **names})
    return config


def _plain(file: Conversion, family: str) -> Config:
    config = common.llama_like(file, family)
    file.rename(LAYERS, LLAMA_NAMES)
    return config


def _permuted(file: Conversion, family: str) -> Config:
    config = {**common.llama_like(file, family), "mlp_bias": file.has("ffn_down.bias")}
    common.unpermute_qk(file)
    file.rename(LAYERS, LLAMA_NAMES)
    return config
