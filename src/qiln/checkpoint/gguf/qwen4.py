"""Qwen 4: what its files have beyond those of Qwen 3.5."""

import numpy as np

from qiln.checkpoint.changes import as_convolution, joined, less_one
from qiln.checkpoint.gguf import qwen3_5
from qiln.checkpoint.gguf.common import LAYERS
from qiln.checkpoint.gguf.conversion import Config, Conversion
from qiln.tensor import as_digits, take_rows

_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_NAMES = {
    **{f"output_hc_{old}": f"model.hyper_connection_mixer.{new}" for old, new in _MIXER.items()},
    **{
        f"hc_{branch}_{old}": f"{owner}_hyper_connection.{new}"
        for branch, owner in (("attn", "attn"), ("ffn", "mlp"))
        for old, new in {**_MIXER, "inject": "block_inject_weight"}.items()
    },
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}


def qwen4exp(file: Conversion) -> Config:
    streams, rank = (file.size(f"hyper_connection.{key}") for key in ("count", "low_rank"))
    for branch in ("hc_attn", "hc_ffn"):
        file.split(f"{branch}_down_inject", {f"{branch}_down": rank, f"{branch}_inject": streams})
    own = {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",  # the file does not say, and llama.cpp knows no other
        "hc_count": streams,
        "hc_lowrank": rank,
        **_indexer(file),
        **(_ngrams(file) if file.states("ple.layers") else {}),
    }
    for name in (name for name in _NAMES if "norm" in name):
        file.change(name, less_one)
    file.rename(LAYERS, _NAMES)
    config = qwen3_5.qwen35(file)
    return {**config.get("text_config", config), **own}


def _indexer(file: Conversion) -> Config:
    heads, size = (file.size(f"attention.indexer.{key}") for key in ("head_count", "key_length"))
    for name in [name for name in file.tensors if name.endswith(".indexer.q_proj.weight")]:
        q, k = file.take(name), file.take(name.replace("q_proj", "k_proj"))
        if k.shape[0] != size or q.shape != (heads * size, *k.shape[1:]):
            file.reject_shape(q)
        by_head = (take_rows(q, rows) for rows in np.arange(heads * size).reshape(heads, size))
        file.tensors[name.replace("q_proj", "qk_proj")] = joined(*by_head, k)
    return {
        "indexer_n_heads": heads,
        "indexer_head_dim": size,
        "indexer_budget": file.size("attention.indexer.top_k"),
        "indexer_compress_ratio": file.size("attention.compress_ratios"),
    }


def _ngrams(file: Conversion) -> Config:
    layers = file.get("ple.layers", list)
    if len(layers) != 1 or type(layers[0]) is not int:  # the file has only one table
        file.refuse("ple.layers")
    module = f"{LAYERS}.{layers[0]}.ple.ple_embedding"
    for key, name in _CONSTANTS.items():
        values = file.get(f"ple.{key}", list)
        if not all(type(value) is int and 0 <= value < 2**63 for value in values):
            file.refuse(f"ple.{key}")
        file.put(f"{module}.{name}", as_digits(name, values))
    file.put(f"{module}.ngram_embedding.weight", file.take("per_layer_token_embd.weight"))
    file.change("ple_conv1d", as_convolution)
    file.ignore("ple.image_token_id", "embedding_length_per_layer_input")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": file.shape("ple_key")[-1],
        "ple_conv_kernel_size": file.size("ple.conv_kernel"),
        "ngram_size": file.size("ple.ngram_size"),
        "heads_per_ngram": file.size("ple.heads_per_ngram"),
        "eos_token_id": file.get("ple.eos_token_id", int),
    }
