"""MLX's checkpoints: their quantised matrices, and what mlx-lm rearranges in float ones too."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.gguf.conversion import mapped
from qiln.checkpoint.gguf.joining import joined
from qiln.checkpoint.quantised.unpacking import FLOATS, Rows, Unpacker, bit_fields, scale_part
from qiln.checkpoint.weights import Stored
from qiln.errors import CheckpointError
from qiln.progress import notice
from qiln.tensor import E2M1, Packing, Part, Tensor, integer_levels, packed, take_matrix

_STACK = re.compile(
    r"(.+?)\.(?:switch_mlp|experts\.switch_glu|experts)\.(\w+_proj|fc[12])\.(weight|bias)"
)
_PARTS = {"fc1": "up_proj", "fc2": "down_proj"}
_CONVOLUTION = re.compile(
    r"\.(linear_attn\.conv1d|mamba\.conv1d|mixer\.conv1d|conv\.conv)\.weight$"
)
_RAISED_GAIN = re.compile(r"(layernorm|model\.norm|\.[qk]_norm)\.weight$")
_MOST_EXPERTS = 1024


def read_mlx(source: Unpacker) -> list[Tensor]:
    return [_matrix(source, module) for module in source.stems(".scales")]


def _matrix(source: Unpacker, module: str) -> Tensor:
    """Shapes cannot tell 4 bits in groups of 64 from 8 in groups of 32, so the config must."""
    words = source.take(f"{module}.weight", ("uint32",))
    bits, span = source.scheme.by_module.get(module) or source.scheme.by_module[""]
    if len(words.shape) < 2 or 32 * words.shape[-1] % (bits * span):
        source.reject(words.name, f"has the shape {list(words.shape)}")
    shape = (*words.shape[:-1], 32 * words.shape[-1] // bits)
    grid = (*shape[:-1], shape[-1] // span)
    codes = Part("uint8", 1, lambda rows: bit_fields(_rows(words)(rows), bits))
    if source.arrays[f"{module}.scales"].dtype != "uint8":
        ends = (source.take(f"{module}.{kind}", FLOATS, *grid) for kind in ("scales", "biases"))
        scales, biases = (scale_part(each, span, _rows(each)) for each in ends)
        packing = Packing(integer_levels(bits), codes, (scales,), offsets=(biases,))
        return packed(words.name, shape, packing)
    read = _rows(source.take(f"{module}.scales", ("uint8",), *grid))
    if (bits, span) == (4, 16):  # nvfp4
        e4m3 = ml_dtypes.float8_e4m3fn
        scales = Part("float16", span, lambda rows: read(rows).view(e4m3).astype(np.float16))
    elif (bits, span) in ((4, 32), (8, 32)):  # mxfp4 and mxfp8
        scales = Part(
            "float8_e8m0fnu", span, lambda rows: read(rows).view(ml_dtypes.float8_e8m0fnu)
        )
    else:
        source.reject(f"{module}.scales", f"has a byte for {span} codes of {bits} bits")
    e4m3_levels = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    levels = E2M1 if bits == 4 else tuple(e4m3_levels.tolist())
    return packed(words.name, shape, Packing(levels, codes, (scales,)))


def _rows(array: Stored) -> Rows:
    return lambda rows: array.read().reshape(prod(array.shape[:-1]), -1)[rows]


def as_transformers(config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """No setting marks a float checkpoint as MLX's, so its names and shapes must."""
    result = dict(each for name, tensor in tensors.items() for each in _unstacked(name, tensor))
    swapped = [
        name
        for name, tensor in result.items()
        if _CONVOLUTION.search(name) and tensor.shape[2:] == (1,) and tensor.shape[1] > 1
    ]
    for name in swapped:
        result[name] = _with_axes_swapped(result[name])
    if any(".linear_attn." in name for name in swapped):  # Qwen's, whose gains have had 1 added
        for name in filter(_RAISED_GAIN.search, list(result)):
            result[name] = mapped(lambda gains: gains - 1)(result[name])
    if str(config.get("model_type")).startswith("qwen"):  # mlx-vlm's, with its own name and layout
        tower = [name for name in result if name.startswith("vision_tower.")]
        result = {name: tensor for name, tensor in result.items() if name not in tower}
        if tower:
            notice(f"passing over {len(tower)} tensors of a tower in MLX's layout")
    if config.get("model_type") == "granitemoehybrid":
        _join_granite_mlps(result)
    for name in [name for name in result if name.endswith(".embed_q.weight")]:
        _join_latent_heads(result, name.removesuffix("embed_q.weight"))
    return {name: t if t.name == name else replace(t, name=name) for name, t in result.items()}


def _unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    found = _STACK.fullmatch(name)
    rank = 3 if name.endswith("weight") else 2
    if not found or len(tensor.shape) != rank or tensor.shape[0] > _MOST_EXPERTS:
        yield name, tensor
        return
    owner, part, kind = found.groups()
    for expert in range(tensor.shape[0]):
        yield (
            f"{owner}.experts.{expert}.{_PARTS.get(part, part)}.{kind}",
            take_matrix(tensor, expert),
        )


def _with_axes_swapped(kernel: Tensor) -> Tensor:
    shape = kernel.shape[0], 1, kernel.shape[1]
    return Tensor(kernel.name, shape, kernel.dtype, lambda: kernel.read().reshape(shape))


def _join_granite_mlps(tensors: dict[str, Tensor]) -> None:
    for name in [name for name in tensors if name.endswith(".mlp.gate_proj.weight")]:
        layer = name.removesuffix("mlp.gate_proj.weight")
        gate, up, down = (
            _pop(tensors, f"{layer}mlp.{x}_proj.weight") for x in ("gate", "up", "down")
        )
        if gate.shape != up.shape:
            raise CheckpointError(f"{gate.name} and {up.name} differ in shape; fetch them again")
        tensors[f"{layer}shared_mlp.input_linear.weight"] = joined(gate, up)
        tensors[f"{layer}shared_mlp.output_linear.weight"] = down


def _join_latent_heads(tensors: dict[str, Tensor], owner: str) -> None:
    """It parts kv_b_proj into a stack of the heads' keys, transposed, and one of their values."""
    keys, values = (_pop(tensors, f"{owner}{part}.weight") for part in ("embed_q", "unembed_out"))
    if len(keys.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise CheckpointError(f"{keys.name} does not fit {values.name}; fetch them again")
    heads, rank, width = keys.shape

    def read() -> NDArray[np.float32]:
        halves = [keys.as_float32().swapaxes(1, 2), values.as_float32()]
        return np.concatenate(halves, axis=1).reshape(-1, rank)

    shape = heads * (width + values.shape[1]), rank
    tensors[f"{owner}kv_b_proj.weight"] = Tensor("", shape, "float32", read)


def _pop(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"the checkpoint has no tensor {name}; fetch it again")
    return tensors.pop(name)
