"""Qwen2.5-VL, Qwen3-VL and Qwen 3.5."""

import numpy as np

from qiln.checkpoint.changes import joined
from qiln.checkpoint.gguf.conversion import Config
from qiln.checkpoint.gguf.mmproj.conversion import EPS, MERGE, Mmproj
from qiln.checkpoint.gguf.mmproj.vit import under
from qiln.tensor import Tensor

_ROOT = "model.visual"
_FAMILIES = {
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}
_NAMES = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    **under(_ROOT, {"patch_embd": "patch_embed.proj", "position_embd": "pos_embed"}),
}
_MOST_TOKENS = 16384


def qwen2_5(file: Mmproj) -> Config:
    file.goes_with("qwen2vl", last="mm.2")
    period = file.size("vision.n_wa_pattern")
    vision = {
        **_tower(file),
        "window_size": file.size("vision.window_size", 112),
        "fullatt_block_indexes": list(range(period - 1, file.layers, period)),
    }
    for index in range(file.layers):
        for ending in ("weight", "bias"):
            parts = [file.take(f"blk.{index}.attn_{part}.{ending}") for part in "qkv"]
            if len({part.shape for part in parts}) > 1:
                file.reject_shape(parts[0])
            file.tensors[f"blk.{index}.attn_qkv.{ending}"] = joined(*parts)
    mlp = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
    merger = under(f"{_ROOT}.merger", {"post_ln": "ln_q", "mm.0": "mlp.0", "mm.2": "mlp.2"})
    file.rename(f"{_ROOT}.blocks", _NAMES | mlp | merger)
    return _wrapper(file, "qwen2_5_vl", vision, fewest_tokens=4)


def qwen3(file: Mmproj) -> Config:
    file.goes_with(*_FAMILIES, last="mm.2")
    flags = file.get("vision.is_deepstack_layers", list, [])
    tapped = [index for index, flag in enumerate(flags) if flag]
    if len(tapped) != (wanted := file.text_setting("{}.n_deepstack_layers", 0)):
        file.mismatch(f"it has {len(tapped)} deepstack layers, not {wanted}")
    vision = {
        **_tower(file),
        "num_position_embeddings": file.matrix("position_embd")[0],
        "deepstack_visual_indexes": tapped,
    }
    names = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    own = "norm", "linear_fc1", "linear_fc2"
    names |= under(f"{_ROOT}.merger", dict(zip(("post_ln", "mm.0", "mm.2"), own, strict=True)))
    for place, layer in enumerate(tapped):
        stored = (f"deepstack.{layer}.{part}" for part in ("norm", "fc1", "fc2"))
        names |= under(
            f"{_ROOT}.deepstack_merger_list.{place}", dict(zip(stored, own, strict=True))
        )
    file.rename(f"{_ROOT}.blocks", _NAMES | names)
    return _wrapper(file, _FAMILIES[file.architecture], vision, fewest_tokens=64)


def _tower(file: Mmproj) -> Config:
    file.ignore(EPS, "vision.image_size")  # the text model's epsilon, and a size that is made up
    first, second = file.take("patch_embd.weight"), file.take("patch_embd.weight.1")
    if (first.shape, first.dtype) != (second.shape, second.dtype) or len(first.shape) != 4:
        file.reject_shape(second)
    file.tensors["patch_embd.weight"] = Tensor(
        first.name,
        (*first.shape[:2], 2, *first.shape[2:]),  # a kernel for each of two frames
        first.dtype,
        lambda: np.stack([first.read(), second.read()], axis=2),
    )
    return {
        **file.layer_sizes(),
        "hidden_act": file.activation(),
        "spatial_merge_size": file.size(MERGE, 2),
    }


def _wrapper(file: Mmproj, family: str, vision: Config, fewest_tokens: int) -> Config:
    area = (vision["patch_size"] * vision["spatial_merge_size"]) ** 2
    processor = {
        "min_pixels": file.size("vision.image_min_pixels", fewest_tokens * area),
        "max_pixels": file.size("vision.image_max_pixels", _MOST_TOKENS * area),
    }
    sections = file.text_setting("{}.rope.dimension_sections")
    if not isinstance(sections, list) or any(sections[3:]):
        file.mismatch("the model does not share its RoPE out among time, row and column")
    rope = {**file.text["rope_parameters"], "mrope_section": sections[:3]}
    text = {**file.text, "model_type": f"{family}_text", "rope_parameters": rope}
    token = file.token("<|image_pad|>")
    return file.wrapper(family, vision, processor, text_config=text, image_token_id=token)
