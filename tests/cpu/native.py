"""Reaches the kernels directly, without a model."""

import numpy as np
import pytest

from qiln import _native
from qiln.tensor import raw_bytes

ISAS = _native.instruction_sets()
every_isa = pytest.mark.parametrize("isa", ISAS)


def pack(weights, format, isa=ISAS[0]):
    format = _native.Format[format]
    out = np.empty(_native.packed_size(format, *weights.shape), np.uint8)
    plain = raw_bytes(weights), _native.Format[weights.dtype.name], *weights.shape
    return out if _native.pack(isa, *plain, None, format, out) else None


def stored(weights, format, isa=ISAS[0]):
    """The values that the weights have once they are packed."""
    out = np.empty(weights.shape, np.float32)
    _native.unpack(pack(weights, format, isa), _native.Format[format], out)
    return out


def linear(x, weights, format, isa, *, terms=1, activation=None):
    """Runs a program that looks each row of x up as a token, and multiplies it by the weights."""
    outputs, inputs = weights.shape
    table = np.zeros((outputs, inputs), np.float32)
    table[: len(x)] = x
    first = pack(table, "float32")
    program = _native.Program(np.concatenate([first, pack(weights, format)]))
    program.add_matrix(0, _native.Format.float32, outputs, inputs, None, 1)
    program.add_matrix(len(first), _native.Format[format], outputs, inputs, None, terms)
    program.add_buffer(inputs)
    program.add_buffer(outputs)
    program.embed(0, 0, 0, 1.0)
    program.select_rows([0])
    kind = activation and _native.Activation[activation]
    program.project(0, [_native.Branch(1, _native.Projection(1, 1, None), kind, None)])
    model = _native.Model(program, 1, isa, [(2, [])], True, _native.KvFormat.float32, 1)
    result = np.empty((len(x), outputs + _native.GROUP), np.float32)
    model.step([(range(len(x)), 0, [0] * len(x), None, len(x))], result)
    return result[:, :outputs]
