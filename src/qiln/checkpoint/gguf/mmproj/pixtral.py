"""Pixtral's tower, in LLaVA, Mistral 3 and LightOnOCR."""

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.gguf.conversion import Config
from qiln.checkpoint.gguf.mmproj.conversion import EPS, MERGE, Mmproj
from qiln.checkpoint.gguf.mmproj.vit import PROJECTOR, TOWER, under

_PROJECTOR_NAMES = {
    "mm.input_norm": "norm",
    "mm.patch_merger": "patch_merger.merging_layer",
    "mm.1": "linear_1",
    "mm.2": "linear_2",
}
_LAYER_NAMES = {
    "ln1": "attention_norm",
    **{f"attn_{part}": f"attention.{part}_proj" for part in "qkv"},
    "attn_out": "attention.o_proj",
    "ln2": "ffn_norm",
    **{f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")},
}
_LIGHTON = "model.vision_encoder", "model.vision_projection"


def pixtral(file: Mmproj) -> Config:
    file.goes_with("llama", "mistral3", last="mm.2")
    file.tensors.pop("token_embd.img_break", None)  # a copy of a row of the model's embedding
    if file.has("mm.patch_merger"):
        return _wrapper(file, "mistral3", "[IMG]", longest=1540)
    file.require(MERGE, 1)
    config = _wrapper(file, "llava", "[IMG]", longest=1024)
    return {**config, "vision_feature_select_strategy": "full"}


def lighton_ocr(file: Mmproj) -> Config:
    file.goes_with("qwen3", last="mm.2")
    return _wrapper(file, "lighton_ocr", "<|image_pad|>", longest=1540)


def _wrapper(file: Mmproj, family: str, placeholder: str, longest: int) -> Config:
    file.require(EPS, 1e-5)
    file.ignore("vision.image_size")  # it only bounds a table of RoPE's angles
    vision = {**file.layer_sizes(), "model_type": "pixtral", "hidden_act": file.activation("gelu")}
    vision["rope_theta"] = file.get("rope.freq_base", float, 1e4)  # only from Mistral's own format

    def order(rows: int) -> NDArray[np.int64]:
        """The converter puts the two columns of each RoPE pair side by side."""
        return np.arange(rows).reshape(vision["num_attention_heads"], -1, 2).swapaxes(1, 2)

    file.reorder("attn_q", order)
    file.reorder("attn_k", order)
    settings = {
        "spatial_merge_size": file.size(MERGE, 2),
        "multimodal_projector_bias": file.has("mm.1.bias"),
        "vision_feature_layer": -1,
        "image_token_id": file.token(placeholder),
    }
    tower, projector = _LIGHTON if family == "lighton_ocr" else (TOWER, PROJECTOR)
    names = under(tower, {"patch_embd": "patch_conv", "pre_ln": "ln_pre"}) | _LAYER_NAMES
    file.rename(f"{tower}.transformer.layers", names | under(projector, _PROJECTOR_NAMES))
    size = {"longest_edge": file.size("vision.preproc_image_size", longest)}
    processor = {"size": size, "patch_size": vision["patch_size"]}
    return file.wrapper(family, vision, processor, **settings)
