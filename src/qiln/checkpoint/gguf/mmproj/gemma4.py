"""Gemma 4, with a tower or in its unified form."""

from math import isqrt

import numpy as np

from qiln.checkpoint.changes import reshaped
from qiln.checkpoint.gguf.conversion import Config
from qiln.checkpoint.gguf.mmproj.conversion import EPS, PATCH, SCALE_FACTOR, Mmproj
from qiln.checkpoint.gguf.mmproj.vit import under
from qiln.tensor import Tensor, permute_columns

_ROOT, _EMBEDDER = "model.vision_tower", "model.embed_vision"
_MATRICES = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_out": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_BOUNDS = {
    f"{old}.{bound}": f"{new}.{bound}"
    for old, new in _MATRICES.items()
    for bound in ("input_min", "input_max", "output_min", "output_max")
}
_NAMES = {
    **{old: f"{new}.linear" for old, new in _MATRICES.items()},
    **_BOUNDS,
    "ln1": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "patch_embd": f"{_ROOT}.patch_embedder.input_proj",
    "position_embd.weight": f"{_ROOT}.patch_embedder.position_embedding_table",
    "std_bias": f"{_ROOT}.std_bias",
    "std_scale": f"{_ROOT}.std_scale",
    "mm.input_projection": f"{_EMBEDDER}.embedding_projection",
}
_UNIFIED_NAMES = {
    "patch_norm.1": "patch_ln1",
    "patch_embd": "patch_dense",
    "patch_norm.2": "patch_ln2",
    "position_embd.weight": "pos_embedding",
    "patch_norm.3": "pos_norm",
    "mm.input_projection": "embedding_projection",
}


def gemma4(file: Mmproj) -> Config:
    file.goes_with("gemma4", last="mm.input_projection")
    file.as_pixel_rows("patch_embd")
    sizes = file.layer_sizes()
    heads = sizes["num_attention_heads"]
    vision = {
        **sizes,
        "num_key_value_heads": heads,
        "head_dim": file.matrix("attn_q")[0] // heads,
        "position_embedding_size": _table(file)[1],
        "use_clipped_linears": file.has("attn_q.input_min"),
        "standardize": file.has("std_bias"),
    }
    for bound in filter(file.has, _BOUNDS):
        if file.shape(bound) != (1,):
            file.reject(f"{bound} is not one number")
        file.change(bound, reshaped(lambda shape: ()))
    file.rename(f"{_ROOT}.encoder.layers", _NAMES)
    return _wrapper(file, "gemma4", vision, file.size(SCALE_FACTOR, 3))


def gemma4_unified(file: Mmproj) -> Config:
    file.goes_with("gemma4", last="mm.input_projection")
    file.require("vision.feed_forward_length", 0)
    file.require("vision.attention.head_count", 0)
    width, columns = file.size("vision.embedding_length"), file.matrix("patch_embd")[1]
    pool = isqrt(columns // 3) // file.size(PATCH)
    if columns != 3 * (pool * file.size(PATCH)) ** 2:
        file.reject(f"its inputs of {columns} values are no squares of patches")
    colours_last = np.arange(columns).reshape(3, -1).T.ravel()
    file.change("patch_embd.weight", lambda weight: permute_columns(weight, colours_last))
    file.reorder("patch_norm.1", lambda rows: colours_last)
    (axes, places, size), table = _table(file), file.take("position_embd.weight")
    file.tensors["position_embd.weight"] = Tensor(
        table.name, (places, axes, size), table.dtype, lambda: table.read().swapaxes(0, 1)
    )
    file.rename("", under(_EMBEDDER, _UNIFIED_NAMES))
    vision = {"mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": places}
    return _wrapper(file, "gemma4_unified", vision, pool)


def _table(file: Mmproj) -> tuple[int, ...]:
    """The shape of the positions: x and y, places, and width."""
    shape = file.shape("position_embd.weight")
    if len(shape) != 3:
        file.reject(f"position_embd has the shape {list(shape)}")
    return shape


def _wrapper(file: Mmproj, family: str, vision: Config, pool: int) -> Config:
    file.ignore("vision.image_size")  # which is made up
    file.require("use_gelu", True)
    patches = {"patch_size": file.size(PATCH), "pooling_kernel_size": pool}
    # No setting says which models look ahead in a picture. E2B and E4B do not.
    causal = file.text["hidden_size_per_layer_input"]
    text = {
        **file.text,
        "use_bidirectional_attention": None if causal else "vision",
        "pad_token_id": file.text_setting("tokenizer.ggml.padding_token_id", 0),
    }
    return file.wrapper(
        family,
        {**vision, **patches, "rms_norm_eps": file.get(EPS, float)},
        {**patches, "do_normalize": True},
        text_config=text,
        image_token_id=file.token("<|image|>"),
    )
