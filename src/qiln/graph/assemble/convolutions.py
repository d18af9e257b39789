"""Finds a convolution's weights, and folds into them what only training keeps apart."""

from dataclasses import replace

import numpy as np

from qiln.graph import ops
from qiln.graph.weights import Weights, derived
from qiln.models.speech.spec import TORCH_NORM, ConvolutionSpec
from qiln.tensor import Tensor


def convolution(weights: Weights, name: str, spec: ConvolutionSpec, inputs: int) -> ops.Convolution:
    stored = spec.channels, inputs // spec.groups, *spec.kernel
    shape = (*stored, 1)[:4]

    def vector(module: str, key: str, part: str) -> Tensor:
        return replace(weights.take(f"{module}.{key}", (spec.channels,)), name=f"{name}.{part}")

    if spec.weight_norm:
        direction = weights.take(f"{spec.module}.weight_v", stored)
        weight = _of_length(direction, weights.take(f"{spec.module}.weight_g", (1, 1, stored[2])))
    else:
        weight = weights.take(f"{spec.module}.weight", stored)
    order = (0, 1, 3, 2) if spec.bins_first else (0, 1, 2, 3)
    weight = derived(
        weight, shape, lambda x: np.ascontiguousarray(x.reshape(shape).transpose(order))
    )
    weight = replace(weight, name=f"{name}.weight")
    bias = vector(spec.module, "bias", "bias") if spec.bias else None
    made = ops.Convolution(weight, bias, spec.stride, *spec.padding, kind=spec.activation)
    if spec.norm is None:
        return made
    gain, shift = (
        vector(spec.norm_module, "weight", "gain"),
        vector(spec.norm_module, "bias", "shift"),
    )
    if spec.norm != "batch":
        return replace(made, gain=gain, shift=shift, over_time=spec.norm == "time")
    mean, variance = (vector(spec.norm_module, f"running_{x}", x) for x in ("mean", "var"))

    def scale() -> np.ndarray:
        return np.asarray(gain.as_float32() / np.sqrt(variance.as_float32() + TORCH_NORM.eps))

    def offsets() -> np.ndarray:
        centred = (bias.as_float32() if bias else 0) - mean.as_float32()
        return np.asarray(centred * scale() + shift.as_float32())

    def scaled() -> np.ndarray:
        return np.asarray(weight.as_float32() * scale().reshape(-1, 1, 1, 1))

    return replace(
        made,
        weight=Tensor(weight.name, shape, "float32", scaled),
        bias=Tensor(f"{name}.bias", (spec.channels,), "float32", offsets),
    )


def _of_length(direction: Tensor, length: Tensor) -> Tensor:
    def read() -> np.ndarray:
        values = direction.as_float32()
        norms = np.sqrt(np.square(values, dtype=np.float64).sum((0, 1)))
        return np.asarray(values * (length.as_float32() / norms).astype(np.float32))

    return Tensor(direction.name, direction.shape, "float32", read)
