"""Writes an export: an ONNX file for each graph, and the weights, one tensor at a time."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qiln.graph import layout
from qiln.graph.ops import BlockModel
from qiln.graph.to_onnx import build_model
from qiln.progress import track

_PAGE = 4096
_CACHE_LINE = 64
_BLOCK_BYTES = 1 << 24


def data_file(path: Path) -> Path:
    """Where the weights of the ONNX file at `path` are."""
    return path.with_name(f"{path.name}.data")


def write_onnx(model: BlockModel, path: Path) -> None:
    """`path` gets the main graph. The others go beside it, and all share its data file."""
    path, written = Path(path), dict[str, ir.ExternalTensor]()
    with data_file(path).open("wb") as data:
        for graph in model.graphs():
            built = build_model(graph)
            for name, value in track(list(built.graph.initializers.items()), "Exporting"):
                assert value.const_value is not None
                if name not in written:
                    written[name] = write_external(value.const_value, data)
                value.const_value = written[name]
            proto = ir.to_proto(built)
            digest = layout.digest(proto, built.metadata_props[layout.INFO_KEY])
            proto.metadata_props.add(key=layout.DIGEST_KEY, value=digest)
            name = model.info.file_name(graph.declared, path.name)
            path.with_name(name).write_bytes(proto.SerializeToString())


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
