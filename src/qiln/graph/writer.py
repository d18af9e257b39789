"""Writes an export: the ONNX file, and beside it the weights, one tensor at a time."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qiln.graph import layout
from qiln.graph.ops import BlockGraph
from qiln.graph.to_onnx import build_model
from qiln.progress import track

_PAGE = 4096
_CACHE_LINE = 64
_BLOCK_BYTES = 1 << 24


def data_file(path: Path) -> Path:
    """Where the weights of the ONNX file at `path` are."""
    return path.with_name(f"{path.name}.data")


def write_onnx(graph: BlockGraph, path: Path) -> None:
    path = Path(path)
    model = build_model(graph)
    with data_file(path).open("wb") as data:
        for value in track(list(model.graph.initializers.values()), "Exporting"):
            assert value.const_value is not None
            value.const_value = write_external(value.const_value, data)
    proto = ir.to_proto(model)
    digest = layout.digest(proto, model.metadata_props[layout.INFO_KEY])
    proto.metadata_props.add(key=layout.DIGEST_KEY, value=digest)
    path.write_bytes(proto.SerializeToString())


def write_external(tensor: ir.TensorProtocol, data: BinaryIO) -> ir.ExternalTensor:
    """Appends a tensor to a data file, aligned for mapping, and returns the reference to it."""
    data.write(bytes(-data.tell() % (_PAGE if tensor.nbytes >= _PAGE else _CACHE_LINE)))
    offset, values, file = data.tell(), tensor.numpy(), Path(data.name)
    assert (values.shape, values.dtype) == (tensor.shape.numpy(), tensor.dtype.numpy())
    _write_rows(values, data)
    return ir.ExternalTensor(
        file.name,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(values.shape),
        name=str(tensor.name),
        base_dir=file.parent,
    )


def _write_rows(values: NDArray[Any], data: BinaryIO) -> None:
    """In blocks, so that a transposed view of a mapped file is never copied whole."""
    values = np.atleast_1d(values)
    step = max(1, _BLOCK_BYTES // values[:1].nbytes)
    for start in range(0, len(values), step):
        data.write(np.ascontiguousarray(values[start : start + step]).view(np.uint8).data)
