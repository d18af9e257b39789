"""Reads an export back into block ops, from its function calls. Weights are mapped, not read."""

import mmap
from collections.abc import Container, Mapping
from math import prod
from pathlib import Path
from typing import Any, get_args

import ml_dtypes
import msgspec
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from qiln.errors import PackageError, UnsupportedError
from qiln.graph import layout, ops, packed
from qiln.graph.fields import from_leaves
from qiln.graph.verify import verify
from qiln.store.cache import FORMAT_VERSION
from qiln.store.manifest import read_info
from qiln.store.migrations import current_graph_info
from qiln.tensor import FloatType, Tensor

_MAX_FILE_BYTES = 2**31  # protobuf's own limit
_EXPORT_AGAIN = "export the model again with `qiln export MODEL`"
_OP_TYPES = {kind.__name__: kind for kind in ops.Op.__subclasses__()}
_FLOAT_TYPES: dict[str, FloatType] = {name: name for name in get_args(FloatType)}
# Older releases of onnx would call bfloat16 float32.
_NUMPY_TYPES: dict[int, Any] = {
    onnx.TensorProto.FLOAT: np.float32,
    onnx.TensorProto.FLOAT16: np.float16,
    onnx.TensorProto.BFLOAT16: ml_dtypes.bfloat16,
    onnx.TensorProto.UINT8: np.uint8,
    onnx.TensorProto.INT8: np.int8,
    onnx.TensorProto.INT32: np.int32,
}


def read_onnx(path: Path) -> ops.BlockModel:
    """`path` holds the main graph."""
    main = read_graph(path)
    info, found = main.info, {main.declared.name: main.ops}
    for declared in info.graphs[1:]:
        file = Path(path).with_name(info.file_name(declared, Path(path).name))
        graph = read_graph(file)
        if (graph.info, graph.declared) != (info, declared):
            raise PackageError(f"{file} belongs to another export; {_EXPORT_AGAIN}")
        found[declared.name] = graph.ops
    return ops.BlockModel(info, found)


def read_graph(path: Path) -> ops.BlockGraph:
    path = Path(path)
    try:
        return _read(path)
    except OSError as error:
        cause = f"{error.filename or path} cannot be read: {error.strerror}"
    except (DecodeError, RecursionError):
        cause = f"{path} is damaged, or is not an ONNX file"
    except ValueError as error:
        cause = f"{path} is damaged: {str(error)[:300]}"
    raise PackageError(f"{cause}; {_EXPORT_AGAIN}")


def _read(path: Path) -> ops.BlockGraph:
    if not 0 < path.stat().st_size <= _MAX_FILE_BYTES:
        raise DecodeError
    model = onnx.ModelProto.FromString(path.read_bytes())
    metadata = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    if layout.FORMAT_KEY not in metadata:
        raise UnsupportedError(
            f"{path} is not an export of Qiln, so only the qaic target takes it; {_EXPORT_AGAIN}"
        )
    version = metadata[layout.FORMAT_KEY]
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise PackageError(f"{path} was exported by another release of Qiln; {_EXPORT_AGAIN}")
    described = metadata.get(layout.INFO_KEY, "")
    if metadata.get(layout.DIGEST_KEY) != layout.digest(model, described):
        raise ValueError("its graph has been changed since it was exported")

    files = _DataFiles(path.parent)
    arrays = {_text(each.name): _array(each, files) for each in model.graph.initializer}
    tensors = {
        name: Tensor(name, values.shape, _FLOAT_TYPES[values.dtype.name], values.view)
        for name, values in arrays.items()
        if values.dtype.name in _FLOAT_TYPES
    }
    for node in model.graph.node:
        if node.domain == layout.HELPER_DOMAIN and _text(node.op_type).startswith(packed.FUNCTION):
            tensor = _packed(node, arrays)
            tensors[tensor.name] = tensor
    calls = (node for node in model.graph.node if node.domain == layout.BLOCK_DOMAIN)
    info = read_info(current_graph_info(msgspec.json.decode(described), int(version), model.graph))
    found: dict[str, ops.Op] = {}
    for op in (_op(node, tensors, found) for node in calls):
        if found.setdefault(op.out, op) is not op:
            raise ValueError(f"{op.out!r} is defined twice")
    graph = ops.BlockGraph(info, info.graph(metadata.get(layout.GRAPH_KEY)), tuple(found.values()))
    verify(graph)
    return graph


def _text(value: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return value.decode() if isinstance(value, bytes) else value


def _op(node: onnx.NodeProto, tensors: dict[str, Tensor], earlier: Container[str]) -> ops.Op:
    kind = _OP_TYPES.get(_text(node.op_type).partition("_")[0])
    if kind is None or not node.output:
        raise ValueError(f"{node.op_type!r} is not a block op")
    flat, inputs = _call(node)
    for role, name in inputs.items():
        if name in earlier or role in kind.operands():
            flat[role] = name
        elif name in tensors:
            flat[role] = tensors[name]
        elif role.partition(".")[0] in kind.__dataclass_fields__:  # else it is an implicit input
            raise ValueError(f"the weight {name!r} is missing")
    return from_leaves(kind, {**flat, "out": node.output[0]})


def _packed(node: onnx.NodeProto, arrays: Mapping[str, NDArray[Any]]) -> Tensor:
    if len(node.output) != 1 or not all(name in arrays for name in node.input):
        raise ValueError("a packed weight lacks some of its parts")
    settings, inputs = _call(node)
    parts = {role: arrays[name] for role, name in inputs.items()}
    return packed.read_packed(_text(node.output[0]), settings, parts)


def _call(node: onnx.NodeProto) -> tuple[dict[str, Any], dict[str, str]]:
    """Its settings, and the names of its inputs by role."""
    settings = {_text(attribute.name): _setting(attribute) for attribute in node.attribute}
    roles = settings.pop(layout.OPERANDS, None)
    if not isinstance(roles, tuple) or len(roles) != len(node.input):
        raise ValueError(f"{node.output[0]!r} does not name its inputs")
    return settings, dict(zip(map(str, roles), node.input, strict=True))


def _setting(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(each.decode() if isinstance(each, bytes) else each for each in value)
    return value.decode() if isinstance(value, bytes) else value


class _DataFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mapped: dict[str, mmap.mmap] = {}

    def map(self, name: str) -> mmap.mmap:
        if name not in self._mapped:
            if Path(name).name != name or name in ("", ".."):
                raise ValueError(f"the weights file {name!r} is not in its folder")
            file = self._folder / name
            if file.stat().st_size == 0:  # which is also the size of a pipe
                raise ValueError(f"{name} is empty")
            with file.open("rb") as data:
                self._mapped[name] = mmap.mmap(data.fileno(), 0, access=mmap.ACCESS_READ)
        return self._mapped[name]


def _array(proto: onnx.TensorProto, files: _DataFiles) -> NDArray[Any]:
    name, shape = _text(proto.name), tuple(proto.dims)
    if proto.data_type not in _NUMPY_TYPES or min(shape, default=0) <= 0:
        raise ValueError(f"{name!r} is not a weight")
    dtype = np.dtype(_NUMPY_TYPES[proto.data_type])
    size = prod(shape) * dtype.itemsize
    source: bytes | mmap.mmap
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        where = {entry.key: _text(entry.value) for entry in proto.external_data}
        source, offset = files.map(where.get("location", "")), int(where.get("offset", 0))
        length = int(where.get("length", size))
    else:
        source, offset = proto.raw_data, 0
        length = len(source)
    if length != size or not 0 <= offset <= len(source) - size:
        raise ValueError(f"the data of {name!r} is cut short")
    return np.frombuffer(source, dtype, prod(shape), offset).reshape(shape)
