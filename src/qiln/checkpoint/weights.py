"""Reads safetensors files as lazy views of a mapping, so no weight is copied until it is used."""

import json
import math
import mmap
import os
import re
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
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
_FLOAT_TYPES: "tuple[FloatType, ...]" = ("float32", "float16", "bfloat16")
_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "U8": "uint8",
    "U32": "uint32",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
# Older checkpoints saved these constants, which are not weights, as booleans or integers.
_CONSTANT = re.compile(r"(attn|attention)\.(bias|causal_mask)$|(position_ids|num_batches_tracked)$")
# These are integers too, and the maths needs them.
HASH_CONSTANT = re.compile(r"\.(layer_multipliers|ngram_heads_(vocab_sizes|offsets))$")


@dataclass(eq=False, repr=False)
class Stored:
    """An array of any type, as a file holds it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    read: "Callable[[], NDArray[Any]]"


def weight_files(folder: Path, offered: Collection[str], name: str) -> list[str]:
    """Which files hold the weights. The index, if one is offered, must be in the folder."""
    if SINGLE_FILE in offered:
        return [SINGLE_FILE]
    if INDEX_FILE in offered:
        return sorted(set(read_index(folder).values()))
    if any(file.endswith(".safetensors") and "-of-" in file for file in offered):
        raise CheckpointError(f"{name} is incomplete: it has shards, but no {INDEX_FILE}")
    if any(re.fullmatch(r"(pytorch_model.*\.bin|.*\.(pt|pth|ckpt))", file) for file in offered):
        raise UnsupportedError(
            f"{name} has only pickled weights, which can run code when read. If you trust it, "
            "save it again as safetensors in Python:\nfrom transformers import "
            "AutoModelForCausalLM as M, AutoTokenizer as T; "
            f"[c.from_pretrained({name!r}).save_pretrained('resaved') for c in (M, T)]"
        )
    raise CheckpointError(f"{name} has no weights: neither {SINGLE_FILE} nor {INDEX_FILE}")


def read_safetensors(path: str | os.PathLike[str]) -> "dict[str, Tensor]":
    return float_tensors(_read_file(Path(path)), str(path))


def read_shards(folder: Path, files: Collection[str]) -> dict[str, Stored]:
    arrays: dict[str, Stored] = {}
    for file in files:
        shard = _read_file(folder / file)
        if repeated := shard.keys() & arrays.keys():
            raise CheckpointError(f"{min(repeated)} is in two shards of {folder}; fetch it again")
        arrays.update(shard)
    if not (folder / SINGLE_FILE).exists():
        for name, file in read_index(folder).items():
            if file in files and name not in arrays and not _CONSTANT.search(name):
                raise CheckpointError(f"{folder / file} lacks {name}, which the index puts there")
    return arrays


def float_tensors(arrays: Mapping[str, Stored], holder: str) -> "dict[str, Tensor]":
    from qiln.tensor import Tensor, as_digits

    tensors = {}
    for name, array in arrays.items():
        if array.dtype == "float64":
            tensors[name] = Tensor(name, array.shape, "float32", partial(_narrowed, array))
        elif array.dtype == "int64" and HASH_CONSTANT.search(name):
            tensors[name] = as_digits(name, array.read())
        elif dtype := float_type(name, array.dtype, holder):
            tensors[name] = Tensor(name, array.shape, dtype, array.read)
    return tensors


def _narrowed(array: Stored) -> "NDArray[Any]":
    return array.read().astype("float32")


def _read_file(path: Path) -> dict[str, Stored]:
    from qiln.checkpoint.unfinished import Extent, refuse_unfinished

    mapping = _map_checked(path)
    start = 8 + int.from_bytes(mapping[:8], "little")
    arrays, extents = {}, []
    for name, entry in json.loads(mapping[8:start]).items():
        if name == "__metadata__":
            continue
        if not isinstance(entry, dict):
            raise CheckpointError(f"{path} is damaged: its entry for {name} is not an object")
        dtype = _TYPES.get(str(entry["dtype"]), str(entry["dtype"]))
        shape, offset = tuple(entry["shape"]), start + entry["data_offsets"][0]
        if (0 in shape and not name.endswith("_extra_state")) or len(shape) > 8:
            raise CheckpointError(f"{path} is damaged: {name} has the shape {list(shape)}")
        arrays[name] = Stored(
            name, shape, dtype, partial(mapped_view, mapping, offset, shape, dtype)
        )
        if not _CONSTANT.search(name):
            end, rows = start + entry["data_offsets"][1], math.prod(shape[:-1])
            extents.append(Extent(name, offset, end, (end - offset) // rows if rows > 1 else 0))
    refuse_unfinished(path, mapping, extents)
    return arrays


def float_type(name: str, dtype: str, holder: str) -> "FloatType | None":
    """Refuses a weight of any other type. None stands for a constant that nothing needs."""
    for known in _FLOAT_TYPES:
        if dtype == known:
            return known
    if _CONSTANT.search(name):
        return None
    raise UnsupportedError(
        f"{name} in {holder} is {dtype}, which is neither a float type nor part of a weight that "
        "a quantization_config describes; use the model's float checkpoint"
    )


def numpy_type(dtype: str) -> Any:
    if not dtype.startswith(("bfloat", "float8")):
        return dtype
    import ml_dtypes

    return getattr(ml_dtypes, dtype)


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


def mapped_view(
    mapping: mmap.mmap, offset: int, shape: tuple[int, ...], dtype: str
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


def read_index(folder: Path) -> dict[str, str]:
    path = folder / INDEX_FILE
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CheckpointError(f"{path} is damaged: it has no weight_map; fetch it again")
    for file in shards.values():
        if not isinstance(file, str) or PurePosixPath(file).name != file or not file.isprintable():
            raise CheckpointError(f"{path} names the shard {file!r}, which is not in its folder")
    return shards
