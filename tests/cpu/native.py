"""Reaches the kernels directly, without a model."""

import numpy as np
import pytest

from qiln import _native
from qiln.runner import Chunk
from qiln.tensor import raw_bytes

ROTATED = ("q8", "q6", "q5", "q4", "q8_bounded", "q6_bounded", "q8_split", "q3")  # as stored
ISAS = _native.instruction_sets()
every_isa = pytest.mark.parametrize("isa", ISAS)


def pack(weights, format, isa=ISAS[0], directions=None):
    out = np.empty(_native.packed_size(format, *weights.shape), np.uint8)
    if format in ROTATED:
        directions = np.empty((0, 0), np.float32) if directions is None else directions
        packer = _native.RotatedPacker(isa, np.ones(weights.shape[1], np.float32), directions)
        return out if packer.pack(raw_bytes(weights), weights.dtype.name, format, out) else None
    plain = raw_bytes(weights), weights.dtype.name, *weights.shape
    return out if _native.pack(isa, *plain, None, format, out) else None


def stored(weights, format, isa=ISAS[0], directions=None):
    """The values that the weights have once they are packed."""
    out = np.empty(weights.shape, np.float32)
    _native.unpack(pack(weights, format, isa, directions), format, out)
    return out


def linear(x, weights, format, isa, *, terms=1, activation=None):
    """Runs a program that looks each row of x up as a token, and multiplies it by the weights."""
    matrix = {"format": format, "terms": terms}
    if format in ROTATED:
        matrix["column_scales"] = [1] * weights.shape[1]
    return product(x, pack(weights, format), matrix, weights.shape, isa, activation)


def product(x, packed, matrix, shape, isa, activation=None):
    """The same, for weights that are packed already, and have these fields."""
    outputs, inputs = shape
    table = np.zeros((outputs, inputs), np.float32)
    table[: len(x)] = x
    first = pack(table, "float32")
    program = _native.Program(np.concatenate([first, packed]))
    shape = {"outputs": outputs, "inputs": inputs}
    program.add("Matrix", {"offset": 0, "format": "float32", **shape})
    program.add("Matrix", {"offset": len(first), **matrix, **shape})
    program.add("Buffer", {"width": inputs})
    program.add("Buffer", {"width": outputs})
    program.add("Embed", {"out": 0, "matrix": 0, "site": 0})
    program.add("SelectRows", {"buffers": [0]})
    branch = {"out": 1, "first": {"matrix": 1, "site": 1}, "kind": activation}
    program.add("Project", {"x": 0, "branches": [branch]})
    model = _native.Model(program, 1, isa, [(2, [])], True, "float32", 1)
    result = np.empty((len(x), outputs + _native.GROUP), np.float32)
    model.step([Chunk(range(len(x)), 0, [0] * len(x), wanted=len(x))], [None], [result])
    return result[:, :outputs]
