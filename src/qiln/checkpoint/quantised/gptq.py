"""GPTQ and AWQ. Both store a module as [inputs, outputs], with a zero and scale for each group."""

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.quantised.settings import Scheme
from qiln.checkpoint.quantised.unpacking import (
    FLOATS,
    Unpacker,
    bit_fields,
    integer_packing,
    scale_part,
)
from qiln.checkpoint.weights import Stored
from qiln.tensor import Part, Tensor, packed, transposed

_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where each of a word's eight outputs is
_WORDS = ("int32",)
# What GPTQModel subtracts from whole words of zeros, by their bits, and its last release that does.
_SUBTRACTED = {
    2: ((0x55555555,), (7, 7, 0)),
    3: ((0x24924924, 0x92492492, 0x49249249), (6, 0, 3)),
    4: ((0x11111111,), (7, 7, 0)),
    8: ((0x01010101,), (7, 7, 0)),
}


def read_gptq(source: Unpacker) -> list[Tensor]:
    return [_oriented(source, _gptq(source, module)) for module in source.stems(".qweight")]


def read_awq(source: Unpacker) -> list[Tensor]:
    return [_oriented(source, _awq(source, module)) for module in source.stems(".qweight")]


def _gptq(source: Unpacker, module: str) -> Tensor:
    """Codes are packed along the inputs, and zeros along the outputs."""
    scales = source.take(f"{module}.scales", FLOATS, None, None)
    groups, outputs = scales.shape
    qzeros = source.take(f"{module}.qzeros", _WORDS, groups, None)
    qweight = source.take(f"{module}.qweight", _WORDS, None, outputs)
    bits = 32 * qzeros.shape[1] / outputs
    if bits not in (2, 3, 4, 8) or 32 * qweight.shape[0] % bits:
        source.reject(qzeros.name, f"has the shape {list(qzeros.shape)}")
    width = int(bits)
    inputs = 32 * qweight.shape[0] // width

    def zeros(rows: slice) -> NDArray[np.uint8]:
        return _zeros(qzeros, width, source.scheme).T[rows]

    def codes(rows: slice) -> NDArray[np.uint8]:
        return bit_fields(qweight.read()[:, rows].T, width)

    part = _scales(source, scales, inputs)
    order = source.column_order(f"{module}.g_idx", inputs, part.span)
    # Files store the symmetric zero in several ways, whatever format they state. Zeros that
    # vary belong to a module with settings of its own.
    symmetric = source.scheme.symmetric and not np.ptp(zeros(slice(None)))
    packing = integer_packing(width, codes, part, None if symmetric else zeros, order)
    return packed(f"{module}.weight", (outputs, inputs), packing)


def _zeros(qzeros: Stored, bits: int, scheme: Scheme) -> NDArray[np.uint8]:
    """[groups, outputs]. Where one was taken from whole words, a zero of 0 has borrowed."""
    words, (subtracted, last_release) = qzeros.read().view(np.uint32), _SUBTRACTED[bits]
    if scheme.zeros_less_one and () < scheme.gptqmodel <= last_release:
        return bit_fields(words + np.resize(np.array(subtracted, np.uint32), words.shape[1]), bits)
    return (bit_fields(words, bits) + np.uint8(scheme.zeros_less_one)) & np.uint8(2**bits - 1)


def _awq(source: Unpacker, module: str) -> Tensor:
    """Codes and zeros are both packed along the outputs."""
    qweight = source.take(f"{module}.qweight", _WORDS, None, None)
    inputs, words = qweight.shape
    scales = source.take(f"{module}.scales", FLOATS, None, 8 * words)
    qzeros = source.take(f"{module}.qzeros", _WORDS, scales.shape[0], words)

    def nibbles(array: Stored, rows: slice) -> NDArray[np.uint8]:
        start, stop, _ = rows.indices(8 * words)
        fields = bit_fields(array.read()[:, start // 8 : -(-stop // 8)], 4)
        wanted = np.arange(start % 8, start % 8 + stop - start)
        places: NDArray[np.int64] = wanted // 8 * 8 + _AWQ_NIBBLES[wanted % 8]
        return fields.T[places]

    packing = integer_packing(
        4,
        lambda rows: nibbles(qweight, rows),
        _scales(source, scales, inputs),
        lambda rows: nibbles(qzeros, rows),
    )
    return packed(f"{module}.weight", (8 * words, inputs), packing)


def _scales(source: Unpacker, scales: Stored, inputs: int) -> Part:
    groups, outputs = scales.shape
    _, span = source.block(scales.name, (outputs, inputs), (outputs, groups))
    return scale_part(scales, span, lambda rows: scales.read().T[rows])


def _oriented(source: Unpacker, weight: Tensor) -> Tensor:
    return transposed(weight) if source.scheme.conv1d and "lm_head" not in weight.name else weight
