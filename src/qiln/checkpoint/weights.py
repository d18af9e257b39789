"""Reads safetensors files as lazy views of a mapping, so no weight is copied until it is used."""

import json
import math
import mmap
import os
import re
import weakref
from collections.abc import Collection
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from qiln.checkpoint.files import read_json, refuse_lfs_pointer
from qiln.errors import CheckpointError, UnsupportedError
from qiln.wording import first_line

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from qiln.tensor import FloatType, Tensor

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES: "dict[str, FloatType]" = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Older checkpoints saved these constants, which are not weights, as booleans or integers.
_CONSTANT = re.compile(r"(attn|attention)\.(bias|causal_mask)$|position_ids$")


def weight_files(folder: Path, offered: Collection[str], name: str) -> list[str]:
    """Which files hold the weights. The index, if one is offered, must be in the folder."""
    if SINGLE_FILE in offered:
        return [SINGLE_FILE]
    if INDEX_FILE in offered:
        return sorted(set(_read_index(folder).values()))
    if any(file.endswith(".safetensors") and "-of-" in file for file in offered):
        raise CheckpointError(f"{name} is incomplete: it has shards, but no {INDEX_FILE}")
    if any(re.fullmatch(r"(pytorch_model.*\.bin|.*\.(pt|pth|ckpt))", file) for file in offered):
        raise UnsupportedError(
            f"{name} has only pickled weights, which can run code when read. If you trust it, "
            "save it again as safetensors in Python:\nfrom transformers import "
            "AutoModelForCausalLM as M, AutoTokenizer as T; "
            f"[c.from_pretrained({name!r}).save_pretrained('resaved') for c in (M, T)]"
        )
    if any(file.endswith(".gguf") for file in offered):
        raise UnsupportedError(
            f"{name} holds GGUF files, which Qiln does not read; use its safetensors release"
        )
    raise CheckpointError(f"{name} has no weights: neither {SINGLE_FILE} nor {INDEX_FILE}")


def read_weights(folder: Path) -> "dict[str, Tensor]":
    offered = os.listdir(folder)
    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder, offered, str(folder)):
        shard = read_safetensors(folder / file)
        if repeated := shard.keys() & tensors.keys():
            raise CheckpointError(f"{min(repeated)} is in two shards of {folder}; fetch it again")
        tensors.update(shard)
    if SINGLE_FILE not in offered:
        for name, file in _read_index(folder).items():
            if name not in tensors and not _CONSTANT.search(name):
                raise CheckpointError(f"{folder / file} lacks {name}, which the index puts there")
    return tensors


def read_safetensors(path: str | os.PathLike[str]) -> "dict[str, Tensor]":
    from qiln.tensor import Tensor

    path = Path(path)
    mapping = _map_checked(path)
    start = 8 + int.from_bytes(mapping[:8], "little")
    tensors = {}
    for name, entry in json.loads(mapping[8:start]).items():
        if name == "__metadata__":
            continue
        if not isinstance(entry, dict):
            raise CheckpointError(f"{path} is damaged: its entry for {name} is not an object")
        stored = str(entry["dtype"])
        dtype = float_type(name, _FLOAT_TYPES.get(stored, stored), str(path))
        if dtype is not None:
            shape, offset = tuple(entry["shape"]), start + entry["data_offsets"][0]
            if 0 in shape or len(shape) > 8:
                raise CheckpointError(f"{path} is damaged: {name} has the shape {list(shape)}")
            tensors[name] = Tensor(
                name, shape, dtype, partial(_view, mapping, offset, shape, dtype)
            )
    return tensors


def float_type(name: str, dtype: str, holder: str) -> "FloatType | None":
    """Refuses a weight of any other type. None stands for a constant that nothing needs."""
    for known in _FLOAT_TYPES.values():
        if dtype == known:
            return known
    if _CONSTANT.search(name):
        return None
    raise UnsupportedError(
        f"{name} in {holder} is {dtype}, but Qiln reads float32, float16 and bfloat16 weights; "
        "if the model is pre-quantised, use its original release"
    )


def numpy_type(dtype: "FloatType") -> Any:
    if dtype != "bfloat16":
        return dtype
    import ml_dtypes

    return ml_dtypes.bfloat16


def _map_checked(path: Path) -> mmap.mmap:
    """The library checks that the header is sound, and that its tensors tile the file exactly."""
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
            with safe_open(path, "numpy"):
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is damaged or cut short ({first_line(error)}); delete it and fetch it again"
        ) from error


def _view(
    mapping: mmap.mmap, offset: int, shape: tuple[int, ...], dtype: "FloatType"
) -> "NDArray[Any]":
    import numpy as np

    flat = np.frombuffer(mapping, numpy_type(dtype), math.prod(shape), offset)
    # Letting go of the pages with the view keeps resident memory near one tensor's size.
    lead = offset % mmap.PAGESIZE
    release = weakref.finalize(
        flat, mapping.madvise, mmap.MADV_DONTNEED, offset - lead, flat.nbytes + lead
    )
    release.atexit = False
    return (flat if flat.flags.aligned else flat.copy()).reshape(shape)


def _read_index(folder: Path) -> dict[str, str]:
    path = folder / INDEX_FILE
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CheckpointError(f"{path} is damaged: it has no weight_map; fetch it again")
    for file in shards.values():
        if not isinstance(file, str) or PurePosixPath(file).name != file or not file.isprintable():
            raise CheckpointError(f"{path} names the shard {file!r}, which is not in its folder")
    return shards
