"""Turns a convolution's kernel into matrices, one for each group of channels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qiln.graph import ops
from qiln.graph.weights import derived, pick_rows
from qiln.tensor import Tensor

_LEAST_ROUNDED = 64  # inputs. Fewer cost little as floats, and they are the sound itself


def layer_fields(op: ops.Convolutions) -> Iterator[tuple[dict[str, Any], str]]:
    """For each layer, what the native op reads, and the role of its matrices."""
    channels = op.channels
    for layer in op.layers:
        outputs, inputs, taps, bin_taps = layer.weight.shape
        fields = {k: v for k, v in vars(layer).items() if k not in ("weight", "bias")}
        fields |= {"taps": taps, "bin_taps": bin_taps}
        groups, channels = channels // inputs, outputs
        if inputs == 1 and groups == outputs:
            fields["by_channel"] = _by_channel(layer)
        else:
            fields["groups"] = tuple(_projections(layer, groups))
        role = "convolution" if groups == 1 else "grouped"
        yield fields, role if inputs * taps * bin_taps >= _LEAST_ROUNDED else "router"


def calibrated_matrices(op: ops.Convolutions) -> list[Tensor]:
    """Groups have few outputs, so rotating their inputs would cost as much as the products."""
    return [x["groups"][0].weight for x, role in layer_fields(op) if role == "convolution"]


def _by_channel(layer: ops.Convolution) -> Tensor:
    channels, _, taps, bin_taps = layer.weight.shape

    def read() -> np.ndarray:
        bias = layer.bias.as_float32() if layer.bias else np.zeros(channels, np.float32)
        return np.vstack([layer.weight.as_float32().reshape(channels, -1).T, bias])

    return Tensor(layer.weight.name, (taps * bin_taps + 1, channels), "float32", read)


def _projections(layer: ops.Convolution, groups: int) -> Iterator[ops.Projection]:
    """A patch has its channels last."""
    outputs, inputs, taps, bin_taps = layer.weight.shape
    shape = outputs // groups, taps * bin_taps * inputs
    for first in range(0, outputs, shape[0]):
        rows, name = (first, first + shape[0]), f"{layer.weight.name}.{first}"
        own = pick_rows(layer.weight, (rows,))
        weight = derived(own, shape, lambda kernel: np.moveaxis(kernel, 1, 3).reshape(shape))
        yield ops.Projection(
            name, replace(weight, name=name), layer.bias and pick_rows(layer.bias, (rows,))
        )
