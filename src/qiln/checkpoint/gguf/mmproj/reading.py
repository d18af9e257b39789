"""Adds an mmproj file's tower to its model, or says why it cannot be used."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from reprlib import repr as brief

import numpy as np

from qiln.checkpoint.gguf.container import Container
from qiln.checkpoint.gguf.conversion import Config
from qiln.checkpoint.gguf.mmproj import gemma4, pixtral, qwen, vit
from qiln.checkpoint.gguf.mmproj.conversion import Mmproj
from qiln.checkpoint.gguf.pairing import name_words
from qiln.checkpoint.gguf.reading import GgufModel
from qiln.errors import CheckpointError, UnsupportedError
from qiln.tensor import Tensor, slabs

PROJECTORS: dict[str, Callable[[Mmproj], Config]] = {
    "gemma3": vit.gemma3,
    "gemma4uv": gemma4.gemma4_unified,
    "gemma4v": gemma4.gemma4,
    "idefics3": vit.idefics3,
    "lfm2": vit.lfm2,
    "lightonocr": pixtral.lighton_ocr,
    "mlp": vit.llava,
    "pixtral": pixtral.pixtral,
    "qwen2.5vl_merger": qwen.qwen2_5,
    "qwen3vl_merger": qwen.qwen3,
}


def with_mmproj(model: GgufModel, container: Container, *, certain: bool) -> GgufModel:
    """Unless the files' names make it `certain` that they are a pair, their headers must."""
    convert = PROJECTORS[_projector_type(container)]
    file = Mmproj(container, model.config, model.metadata)
    config = convert(file)
    file.check_all_used()
    names = [str(each.metadata.get("general.name", "")) for each in (model, container)]
    own, other = ("".join(name_words(name)) for name in names)
    if not certain and not (own and own == other):
        raise CheckpointError(
            f"{container.path} may belong to another model; if it is this one's, give it the name "
            "of the model's file with mmproj- in front"
        )
    for name, tensor in container.tensors.items():
        if not name.endswith(("_min", "_max")) and not _is_finite(tensor):  # bounds may be infinite
            file.reject(f"{brief(name)} has values that are not finite")
    return replace(model, config=config, tensors=model.tensors | file.converted)


def _projector_type(container: Container) -> str:
    path, metadata = container.path, container.metadata
    if metadata.get("general.architecture") != "clip":
        raise CheckpointError(f"{path} is named as an mmproj file, but is none")
    if not metadata.get("clip.has_vision_encoder"):
        raise UnsupportedError(f"{path} has no tower for pictures")
    oldest = "mlp" if metadata.get("clip.has_llava_projector") else None
    kind = metadata.get("clip.vision.projector_type", metadata.get("clip.projector_type", oldest))
    if not isinstance(kind, str) or kind not in PROJECTORS:
        raise UnsupportedError(
            f"{path} has the projector type {brief(kind)}, which is not supported; "
            f"the types are {', '.join(PROJECTORS)}"
        )
    return kind


def _is_finite(tensor: Tensor) -> bool:
    """Compiling would find this too, but only when it is too late to go on without the tower."""
    runs = slabs(prod(tensor.shape[:-1]), tensor.shape[-1])
    if packing := tensor.packing:
        readers = [part.read for part in (*packing.scales, *packing.offsets)]
    else:
        readers = [tensor.read().reshape(-1, tensor.shape[-1]).__getitem__]
    return all(np.isfinite(read(rows)).all() for read in readers for rows in runs)
