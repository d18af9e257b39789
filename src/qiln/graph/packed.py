"""A packed weight in an export: its parts are initializers, and a call of `Unpack` makes floats.

Any ONNX runtime can run that call, and most do so once, while loading. Qiln reads the parts.

Codes are stored in planes of 8, 4, 2 or 1 bits, low bits first, so that six bits take six. In a
plane that is W bytes wide, byte j holds the columns j, j + W, j + 2W, ..., from its low end.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, get_args

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qiln.graph import layout
from qiln.graph.builder import Builder
from qiln.graph.ops.base import need
from qiln.tensor import FloatType, Packing, Part, Tensor, packed, slabs

FUNCTION = "Unpack"
_E8M0 = "float8_e8m0fnu"  # which opset 17 lacks, so it is stored as bytes


@dataclass(frozen=True)
class _Stored:
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


def _planes(bits: int) -> list[tuple[int, int]]:
    """The lowest bit of each plane, and its number of bits."""
    sizes = [size for size in (8, 4, 2, 1) if bits & size]
    return [(sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _width(columns: int, span: int) -> int:
    return -(-columns // span)


def _factors(packing: Packing) -> dict[str, Part]:
    zeros = (packing.zeros,) if packing.zeros else ()
    kinds = {"zeros": zeros, "scales": packing.scales, "offsets": packing.offsets}
    return {f"{kind}.{i}": part for kind, parts in kinds.items() for i, part in enumerate(parts)}


class Unpacker:
    """Adds packed weights to a model's main graph, initializers and functions."""

    def __init__(
        self,
        main: Builder,
        initializers: dict[str, ir.Value],
        functions: dict[Hashable, ir.Function],
        opset: int,
    ) -> None:
        self._main, self._initializers, self._functions = main, initializers, functions
        self._opset = opset
        self._values: dict[str, ir.Value] = {}
        self._variants = 0

    def value(self, tensor: Tensor, packing: Packing) -> ir.Value:
        if tensor.name in self._values:
            return self._values[tensor.name]
        stored, factors = _stored_parts(tensor, packing), _factors(packing)
        attributes: dict[str, Any] = {
            "shape": list(tensor.shape),
            "levels": [float(level) for level in packing.levels],
            "spans": [part.span for part in factors.values()],
            "types": [part.dtype for part in factors.values()],
            layout.OPERANDS: list(stored),
        }
        variant = FUNCTION, repr(attributes)
        if variant not in self._functions:
            given = {role: ir.Value(name=role) for role in stored}
            b = Builder(self._main.stored, lambda values: values)
            outputs = [_emit(b, given, tensor.shape, packing)]
            self._variants += 1
            self._functions[variant] = ir.Function(
                layout.HELPER_DOMAIN,
                FUNCTION if self._variants == 1 else f"{FUNCTION}_{self._variants}",
                graph=ir.Graph(
                    list(given.values()), outputs, nodes=b.nodes, opset_imports={"": self._opset}
                ),
                attributes=[ir.Attr(key, ir.AttributeType.UNDEFINED, None) for key in attributes],
            )
        inputs = [self._initializer(f"{tensor.name}.{role}", stored[role]) for role in stored]
        (value,) = self._main.node(
            self._functions[variant].name, inputs, attributes, domain=layout.HELPER_DOMAIN
        )
        value.name, self._values[tensor.name] = tensor.name, value
        return value

    def _initializer(self, name: str, stored: _Stored) -> ir.Value:
        dtype = np.dtype("uint8" if stored.dtype == _E8M0 else stored.dtype)
        lazy = ir.LazyTensor(
            lambda: ir.Tensor(stored.read().view(dtype)),
            ir.DataType.from_numpy(dtype),
            ir.Shape(stored.shape),
            name=name,
        )
        return self._initializers.setdefault(name, ir.Value(name=name, const_value=lazy))


def _stored_parts(tensor: Tensor, packing: Packing) -> dict[str, _Stored]:
    rows, columns = tensor.shape

    def whole(dtype: str, span: int, read: Callable[[slice], NDArray[Any]]) -> _Stored:
        shape = rows, _width(columns, span)

        def read_all() -> NDArray[Any]:
            values = np.empty(shape, dtype)
            for slab in slabs(rows, columns):
                values[slab] = read(slab)
            return values

        return _Stored(dtype, shape, read_all)

    def plane(low: int, size: int, slab: slice) -> NDArray[np.uint8]:
        codes, width = packing.codes.read(slab), _width(columns, 8 // size)
        if size != packing.bits:
            codes = codes >> low & (2**size - 1)
        joined = np.zeros((len(codes), width), np.uint8)
        for run in range(8 // size):
            piece = codes[:, run * width : (run + 1) * width]
            joined[:, : piece.shape[1]] |= piece * np.uint8(1 << run * size)
        return joined

    stored = {
        f"codes.{index}": whole("uint8", 8 // size, partial(plane, low, size))
        for index, (low, size) in enumerate(_planes(packing.bits))
    }
    for role, part in _factors(packing).items():
        stored[role] = whole(part.dtype, part.span, part.read)
    if (order := packing.order) is not None:
        stored["places"] = _Stored("int32", (columns,), lambda: np.argsort(order).astype(np.int32))
    return stored


def _emit(
    b: Builder, given: Mapping[str, ir.Value], shape: tuple[int, ...], packing: Packing
) -> ir.Value:
    columns, factors, every_byte = shape[1], _factors(packing), np.arange(256, dtype=np.uint8)

    def plane(index: int, low: int, size: int) -> ir.Value:
        table = np.stack([every_byte >> at & (2**size - 1) for at in range(0, 8, size)]) << low
        pieces = b.constant(table.astype(np.int32))
        runs = b.op("Gather", pieces, b.to_int32(given[f"codes.{index}"]), axis=1)
        return b.columns(b.reshape(b.transpose(runs, 1, 0, 2), 0, -1), 0, columns)

    def spread(role: str) -> ir.Value:
        part, values = factors[role], given[role]
        if part.dtype == _E8M0:
            powers = b.floats(every_byte.view(ml_dtypes.float8_e8m0fnu))
            values = b.op("Gather", powers, b.to_int32(values))
        entries = b.op("Div", b.count_to(b.ints(columns)), b.ints(part.span))
        return b.op("Gather", b.to_float(values), entries, axis=1)

    planes = [plane(index, *each) for index, each in enumerate(_planes(packing.bits))]
    values = b.op("Gather", b.floats(packing.levels), reduce(partial(b.op, "Add"), planes))
    for kind, operation in (("zeros", "Sub"), ("scales", "Mul"), ("offsets", "Add")):
        if terms := [spread(role) for role in factors if role.startswith(kind)]:
            values = b.op(operation, values, reduce(partial(b.op, "Mul"), terms))
    return b.op("Gather", values, given["places"], axis=1) if "places" in given else values


def read_packed(
    name: str, settings: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]
) -> Tensor:
    """From a call's attributes, and its inputs by role. A ValueError says what does not fit."""
    fault = f"the packed weight {name!r} is inconsistent"
    shape, levels, spans, types = (
        _listed(settings.get(key), kind, fault)
        for key, kind in (("shape", int), ("levels", float), ("spans", int), ("types", str))
    )
    need(len(shape) == 2 and min(*shape, *spans) > 0, fault)
    need(len(levels) in {2**bits for bits in range(1, 9)}, fault)
    (rows, columns), left = shape, dict(arrays)

    def take(role: str, dtype: str, *wanted: int) -> NDArray[Any]:
        values = left.pop(role, None)
        stored = "uint8" if dtype == _E8M0 else dtype
        if values is None or (values.dtype.name, values.shape) != (stored, wanted):
            raise ValueError(fault)
        return values.view(dtype)

    planes = [
        (low, size, take(f"codes.{index}", "uint8", rows, _width(columns, 8 // size)))
        for index, (low, size) in enumerate(_planes((len(levels) - 1).bit_length()))
    ]
    order = None
    if "places" in left:
        places = take("places", "int32", columns)
        order = np.argsort(places).astype(np.int32)
        need(np.array_equal(places[order], np.arange(columns)), fault)
    parts: dict[str, list[Part]] = {"zeros": [], "scales": [], "offsets": []}
    need(len(left) == len(spans) == len(types), fault)
    for role, span, dtype in zip(list(left), spans, types, strict=True):
        kind = role.partition(".")[0]
        need(kind in parts and dtype in (*get_args(FloatType), "uint8", "int8", _E8M0), fault)
        values = take(role, dtype, rows, _width(columns, span))
        parts[kind].append(Part(dtype, span, values.__getitem__))
    need(parts["scales"] and len(parts["zeros"]) <= 1, fault)

    def codes(slab: slice) -> NDArray[np.uint8]:
        found = []
        for low, size, values in planes:
            runs = [values[slab] >> at & (2**size - 1) for at in range(0, 8, size)]
            found.append(np.concatenate(runs, axis=1)[:, :columns] * np.uint8(1 << low))
        return np.asarray(reduce(np.bitwise_or, found), np.uint8)

    zeros = parts["zeros"][0] if parts["zeros"] else None
    factors = tuple(parts["scales"]), zeros, tuple(parts["offsets"])
    return packed(name, shape, Packing(levels, Part("uint8", 1, codes), *factors, order))


def _listed(value: object, kind: type, fault: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple) or not value or any(type(each) is not kind for each in value):
        raise ValueError(fault)
    return value
