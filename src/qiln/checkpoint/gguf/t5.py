"""T5, and its later form with a gated MLP and a head of its own, which Flan-T5 has."""

import re

from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.conversion import Config, Conversion

_IN_BLOCK = re.compile(r"(enc|dec)\.blk\.(\d{1,9})\.(\w+)\.weight")
_OUTER_NAMES = {
    "token_embd": "shared",
    "output": "lm_head",
    "enc.output_norm": "encoder.final_layer_norm",
    "dec.output_norm": "decoder.final_layer_norm",
}


def t5(file: Conversion) -> Config:
    gated, tied = file.has("enc.blk.0.ffn_gate"), not file.has("output")
    file.ignore(common.LAYER_EPS)
    file.require(common.KV_HEADS, file.size(common.HEADS))
    config = {
        "model_type": "t5",
        "vocab_size": file.shape("token_embd")[0],
        "d_model": file.size("embedding_length"),
        "d_kv": common.head_dim(file),
        "d_ff": file.size("feed_forward_length"),
        "num_layers": file.layers,
        "num_decoder_layers": file.size("decoder_block_count", file.layers),
        "num_heads": file.size(common.HEADS),
        "n_positions": file.size("context_length"),
        "layer_norm_epsilon": file.get(common.RMS_EPS, float),
        "relative_attention_num_buckets": file.size("attention.relative_buckets_count"),
        "decoder_start_token_id": file.get("decoder_start_token_id", int, 0),
        "feed_forward_proj": "gated-gelu" if gated else "relu",
        "tie_word_embeddings": tied,
        "scale_decoder_outputs": tied or not gated,  # the first form's head may be stored again
    }
    file.rename("", _OUTER_NAMES)
    names = {"enc": _block_names(1, gated), "dec": _block_names(2, gated)}
    for found in filter(None, map(_IN_BLOCK.fullmatch, list(file.tensors))):
        half, number, module = found.groups()
        if own := names[half].get(module):
            file.put(f"{half}oder.block.{number}.layer.{own}.weight", file.take(found[0]))
    return config


def _block_names(mlp: int, gated: bool) -> dict[str, str]:
    names = {
        "ffn_norm": f"{mlp}.layer_norm",
        "ffn_gate": f"{mlp}.DenseReluDense.wi_0",
        "ffn_up": f"{mlp}.DenseReluDense.{'wi_1' if gated else 'wi'}",
        "ffn_down": f"{mlp}.DenseReluDense.wo",
    }
    for place, (old, new) in enumerate([("attn", "Self"), ("cross_attn", "EncDec")]):
        names |= {f"{old}_{part}": f"{place}.{new}Attention.{part}" for part in "qkvo"}
        names[f"{old}_rel_b"] = f"{place}.{new}Attention.relative_attention_bias"
        names[f"{old}_norm"] = f"{place}.layer_norm"
    return names
