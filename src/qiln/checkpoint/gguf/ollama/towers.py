"""A blob holds its model's towers too. They are restated as an mmproj file would have them."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np

from qiln.checkpoint.changes import joined
from qiln.checkpoint.gguf.container import Container
from qiln.checkpoint.gguf.conversion import Config
from qiln.checkpoint.gguf.ollama.blob import Blob, renamed, taken
from qiln.errors import CheckpointError, UnsupportedError
from qiln.tensor import Tensor, take_rows

Tensors = dict[str, Tensor]

_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
_SETTINGS = ("vision.", "vision_", "audio.", "mm.", "image_token_", "spatial_merge_size")
_SHARED = (
    "block_count",
    "embedding_length",
    "attention.head_count",
    "attention.layer_norm_epsilon",
    "image_mean",
    "image_std",
    "image_size",
    "patch_size",
    "projector.scale_factor",
    "spatial_merge_size",
    "window_size",
)
_HALVES = {"vision.image_mean": [0.5] * 3, "vision.image_std": [0.5] * 3}
_CLIP_COLOURS = {
    "vision.image_mean": [0.48145466, 0.4578275, 0.40821073],
    "vision.image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class Towers:
    path: Path
    architecture: str
    settings: Config
    tensors: Tensors

    def as_mmproj(self) -> Container:
        path = self.path
        if self.architecture not in _TOWERS:
            raise UnsupportedError(f"Qiln does not run the tower in {path}")
        try:
            usual, tensors = _TOWERS[self.architecture](self.settings, dict(self.tensors))
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise CheckpointError(f"the tower in {path} is damaged ({error!r})") from error
        keys = (f"vision.{key}" for key in _SHARED)
        stated = {key: self.settings[key] for key in keys if self.settings.get(key)}
        clip = {"has_vision_encoder": True, **usual, **stated}
        metadata = {"general.architecture": "clip", **{f"clip.{k}": v for k, v in clip.items()}}
        return Container(path, metadata, tensors)


def take_towers(blob: Blob) -> Towers | None:
    tensors: Tensors = {}
    settings: Config = {}
    for start in _TENSORS:
        tensors |= {start + name: each for name, each in taken(blob.tensors, start).items()}
    for start in _SETTINGS:
        settings |= {start + key: value for key, value in taken(blob.settings, start).items()}
    if isinstance(tapped := settings.get("vision.deepstack_visual_indexes"), list) and tapped:
        blob.settings.setdefault("n_deepstack_layers", len(tapped))
    return Towers(blob.path, blob.architecture, settings, tensors) if tensors else None


def _gemma3(settings: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    names = {
        "patch_embedding": "patch_embd",
        "position_embedding": "position_embd",
        "post_layernorm": "post_ln",
        "layer_norm1": "ln1",
        "layer_norm2": "ln2",
        "attn_output": "attn_out",
        "mlp.fc1": "ffn_up",
        "mlp.fc2": "ffn_down",
        "mm_input_projection": "input_projection",
        "mm_soft_emb_norm": "soft_emb_norm",
    }
    side = settings["vision.image_size"] // settings["vision.patch_size"]
    pool = {
        "vision.projector.scale_factor": side // isqrt(settings.get("mm.tokens_per_image", 256))
    }
    return {"projector_type": "gemma3", "use_gelu": True, **pool, **_HALVES}, renamed(
        tensors, names
    )


def _gemma4(settings: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    colours = {"vision.image_mean": [0.0] * 3, "vision.image_std": [1.0] * 3}
    return {"projector_type": "gemma4v", **colours}, tensors


def _mistral3(settings: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    heads = settings["vision.attention.head_count"]
    for name, tensor in tensors.items():
        if name.endswith((".attn_q.weight", ".attn_k.weight")):  # RoPE's pairs go side by side
            order = np.arange(tensor.shape[0]).reshape(heads, 2, -1).swapaxes(1, 2)
            tensors[name] = take_rows(tensor, order.ravel())
    names = {
        "patch_conv": "patch_embd",
        "encoder_norm": "pre_ln",
        "attn_norm": "ln1",
        "attn_output": "attn_out",
        "ffn_norm": "ln2",
        "mm.norm": "mm.input_norm",
        "patch_merger.merging_layer": "patch_merger",
        "linear_1": "1",
        "linear_2": "2",
    }
    usual = {
        "projector_type": "pixtral",
        "use_silu": True,
        "rope.freq_base": settings.get("vision.rope.freq_base") or 1e4,
        "vision.spatial_merge_size": settings["spatial_merge_size"],
    }
    return usual | _CLIP_COLOURS, renamed(tensors, names)


def _qwen2_5(settings: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    whole = settings.get("vision.fullatt_block_indexes") or [7, 15, 23, 31]
    period = whole[0] + 1
    if whole != list(range(whole[0], settings["vision.block_count"], period)):
        raise ValueError("its layers without a window are not evenly spaced")
    names = {
        "patch_embd_0": "patch_embd",
        "patch_embd_1.weight": "patch_embd.weight.1",
        "merger.ln_q": "post_ln",
        "v.merger.mlp": "mm",
    }
    usual = {"projector_type": "qwen2.5vl_merger", "use_silu": True, "vision.n_wa_pattern": period}
    return usual | _CLIP_COLOURS, renamed(tensors, names)


def _qwen3(settings: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        if len({part.shape for part in parts}) > 1:
            raise ValueError(f"{name} and its neighbours differ in shape")
        tensors[name.replace("attn_q", "attn_qkv")] = joined(*parts)
    kernel = tensors.pop("v.patch_embed.weight")
    tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = _frames(kernel)
    tapped = settings.get("vision.deepstack_visual_indexes") or []
    names = {
        f"deepstack_merger.{place}.{old}": f"deepstack.{layer}.{old.removeprefix('linear_')}"
        for place, layer in enumerate(tapped)
        for old in ("norm", "linear_fc1", "linear_fc2")
    } | {
        "patch_embed": "patch_embd",
        "pos_embed": "position_embd",
        "norm1": "ln1",
        "norm2": "ln2",
        "mlp.linear_fc1": "ffn_up",
        "mlp.linear_fc2": "ffn_down",
        "merger.norm": "post_ln",
        "v.merger.linear_fc1": "mm.0",
        "v.merger.linear_fc2": "mm.2",
    }
    usual: dict[str, Any] = {"projector_type": "qwen3vl_merger", "use_gelu": True, **_HALVES}
    last = min(max(tapped, default=-1), len(tensors))
    usual["vision.is_deepstack_layers"] = [layer in tapped for layer in range(last + 1)]
    for old, new in (("shortest_edge", "image_min_pixels"), ("longest_edge", "image_max_pixels")):
        if pixels := settings.get(f"vision.{old}"):
            usual[f"vision.{new}"] = pixels
    return usual, renamed(tensors, names)


def _frames(kernel: Tensor) -> list[Tensor]:
    """It is stored with its outputs and colours on one axis, and then its two frames."""
    rows, frames, height, width = kernel.shape
    if rows % 3 or frames != 2:
        raise ValueError(f"{kernel.name} has the shape {list(kernel.shape)}")
    shape = rows // 3, 3, height, width

    def frame(index: int) -> Tensor:
        return Tensor("", shape, kernel.dtype, lambda: kernel.read()[:, index].reshape(shape))

    return [frame(0), frame(1)]


_TOWERS: dict[str, Callable[[Config, Tensors], tuple[Config, Tensors]]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "qwen25vl": _qwen2_5,
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), _qwen3),
}
