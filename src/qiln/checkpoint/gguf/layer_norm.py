"""The older architectures, which have layer norms and ungated MLPs."""

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.common import HEADS, LAYER_EPS, LAYERS, LLAMA_NAMES
from qiln.checkpoint.gguf.conversion import Config, Conversion

_GPT2_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_NEOX_NAMES = {
    "token_embd": "gpt_neox.embed_in",
    "output_norm": "gpt_neox.final_layer_norm",
    "output": "embed_out",
    "attn_norm": "input_layernorm",
    "attn_qkv": "attention.query_key_value",
    "attn_output": "attention.dense",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.dense_h_to_4h",
    "ffn_down": "mlp.dense_4h_to_h",
}
_FALCON_NAMES = {
    **_NEOX_NAMES,
    "token_embd": "transformer.word_embeddings",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_qkv": "self_attention.query_key_value",
    "attn_output": "self_attention.dense",
}
_MPT_NAMES = {
    "token_embd": "transformer.wte",
    "output_norm": "transformer.norm_f",
    "output": "lm_head",
    "attn_norm": "norm_1",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "ffn_norm": "norm_2",
    "ffn_up": "ffn.up_proj",
    "ffn_down": "ffn.down_proj",
}


def gpt2(file: Conversion) -> Config:
    config = _gpt(file, "gpt2")
    for module in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"):
        file.transpose(module)
    file.rename("transformer.h", _GPT2_NAMES)
    return config


def starcoder(file: Conversion) -> Config:
    config = _gpt(file, "gpt_bigcode")
    file.require(common.KV_HEADS, 1)
    file.rename("transformer.h", _GPT2_NAMES)
    return config


def starcoder2(file: Conversion) -> Config:
    config = {**_rotary(file, "starcoder2"), "norm_epsilon": file.get(LAYER_EPS, float)}
    config["use_bias"] = file.has("attn_output.bias")
    file.rename(LAYERS, {**LLAMA_NAMES, "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"})
    return config


def phi2(file: Conversion) -> Config:
    config = {**_rotary(file, "phi"), "layer_norm_eps": file.get(LAYER_EPS, float)}
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    names = {"output_norm": "model.final_layernorm", "attn_output": "self_attn.dense"}
    file.rename(LAYERS, {**LLAMA_NAMES, **names, "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"})
    return config


def gpt_neox(file: Conversion) -> Config:
    config = {
        **common.sizes(file, "gpt_neox"),
        "intermediate_size": _mlp_width(file),
        "layer_norm_eps": file.get(LAYER_EPS, float),
        "use_parallel_residual": file.get("use_parallel_residual", bool, True),
        "attention_bias": file.has("attn_output.bias"),
        "rope_parameters": {"partial_rotary_factor": 1.0, **common.rope(file)},
    }
    _group_qkv(file, file.size(HEADS))
    file.rename("gpt_neox.layers", _NEOX_NAMES)
    return config


def falcon(file: Conversion) -> Config:
    kv_heads, two_norms = file.size(common.KV_HEADS, 1), file.has("attn_norm_2")
    config = {
        **common.sizes(file, "falcon"),
        "ffn_hidden_size": _mlp_width(file),
        "layer_norm_epsilon": file.get(LAYER_EPS, float),
        "new_decoder_architecture": True,  # which can express the first models' layout too
        "num_kv_heads": kv_heads,
        "num_ln_in_parallel_attn": 1 + two_norms,
        "rope_parameters": common.rope(file),
    }
    _group_qkv(file, kv_heads)
    norms = {"attn_norm": "ln_mlp", "attn_norm_2": "ln_attn"} if two_norms else {}
    file.rename("transformer.h", {**_FALCON_NAMES, **norms})
    return config


def mpt(file: Conversion) -> Config:
    config = common.sizes(file, "mpt")
    file.ignore("feed_forward_length")
    file.require(common.KV_HEADS, file.size(HEADS))
    slope = file.get("attention.max_alibi_bias", float, 0.0)
    attention = {
        "alibi": bool(slope),
        "alibi_bias_max": int(slope) if slope.is_integer() else slope,
        "clip_qkv": file.get("attention.clamp_kqv", float, None),
    }
    file.rename("transformer.blocks", _MPT_NAMES)
    return {
        **config,
        "max_seq_len": config["max_position_embeddings"],
        "layer_norm_epsilon": file.get(LAYER_EPS, float),
        "attn_config": attention,
    }


def _mlp_width(file: Conversion) -> int:
    """The converter writes four times the model's width for some of these, whatever it is."""
    file.ignore("feed_forward_length")
    return file.shape("ffn_up")[0]


def _gpt(file: Conversion, family: str) -> Config:
    return {
        **common.sizes(file, family),
        "max_position_embeddings": file.shape("position_embd")[0],
        "n_inner": _mlp_width(file),
        "layer_norm_epsilon": file.get(LAYER_EPS, float),
    }


def _rotary(file: Conversion, family: str) -> Config:
    common.split_qkv(file)
    return {
        **common.sizes(file, family),
        "intermediate_size": _mlp_width(file),
        "num_key_value_heads": common.kv_heads(file),
        "rope_parameters": common.rope(file),
    }


def _group_qkv(file: Conversion, groups: int) -> None:
    """The checkpoint follows each group's queries with its key and value."""
    kv = groups * common.head_dim(file)

    def order(rows: int) -> NDArray[np.int64]:
        parts = np.split(np.arange(rows), [rows - 2 * kv, rows - kv])
        return np.concatenate([part.reshape(groups, -1) for part in parts], axis=1)

    file.reorder("attn_qkv", order)
