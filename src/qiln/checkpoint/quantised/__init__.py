"""Quantised safetensors, read as packed tensors with the float checkpoint's names and shapes."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from qiln.checkpoint.quantised import bitnet, compressed, floats, gptq, mlx
from qiln.checkpoint.quantised.settings import Scheme, read_scheme
from qiln.checkpoint.quantised.unpacking import Unpacker
from qiln.checkpoint.weights import Stored
from qiln.progress import notice
from qiln.tensor import Tensor

# Each reader takes its arrays out of the unpacker, and returns the weights that they make.
_READERS: dict[str, tuple[Callable[[Unpacker], list[Tensor]], ...]] = {
    "gptq": (gptq.read_gptq,),
    "awq": (gptq.read_awq,),
    "bitnet": (bitnet.read_bitnet,),
    "fp8": (floats.read_bytes,),
    "mxfp4": (floats.read_mxfp4,),
    "mlx": (mlx.read_mlx,),
    "modelopt": (compressed.read_modelopt, floats.read_bytes),
    "compressed-tensors": (compressed.read_packed, floats.read_bytes),
}
_FOR_ACTIVATIONS = re.compile(
    r"[._]((input|output)_(global_scale|scale|zero_point)|activation_scale|[qkv]_(scale|zero_point))$"
)


def unpack(
    config: Mapping[str, Any], arrays: Mapping[str, Stored], holder: str
) -> tuple[dict[str, Tensor], dict[str, Stored]]:
    """The quantised weights, and the arrays that are no part of them."""
    scheme: Scheme | None = read_scheme(config)
    if scheme is None:
        return {}, dict(arrays)
    kept = {name: array for name, array in arrays.items() if not _FOR_ACTIVATIONS.search(name)}
    if len(kept) < len(arrays):
        notice(
            f"passing over {len(arrays) - len(kept)} scales for activations and KV, "
            "which Qiln keeps more precisely"
        )
    unpacker = Unpacker(kept, scheme, holder)
    weights = [weight for read in _READERS[scheme.method] for weight in read(unpacker)]
    for weight in weights:
        if weight.name in unpacker.arrays:
            unpacker.reject(weight.name, "is there both quantised and as floats")
    return {weight.name: weight for weight in weights}, unpacker.arrays
