"""LFM2 and LFM3, which have short convolutions."""

from qiln.checkpoint.changes import as_convolution
from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.common import KV_HEADS, LAYERS, LLAMA_NAMES, RMS_EPS, SIGMOID
from qiln.checkpoint.gguf.conversion import Config, Conversion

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


def lfm2(file: Conversion) -> Config:
    config = {
        **_convolutional(file, "lfm2"),
        "block_auto_adjust_ff_dim": False,
        "rope_parameters": common.rope(file),
    }
    if file.has("ffn_gate_inp"):
        file.require("expert_gating_func", SIGMOID)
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
