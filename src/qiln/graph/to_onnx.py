"""Turns a block graph into an ONNX model in memory. Its weights stay unread."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from qiln.graph import layout, ops
from qiln.graph.builder import DATA_TYPES, Builder
from qiln.graph.dialect import Body, Context, Dialect, Emit
from qiln.graph.fields import Leaf, leaves
from qiln.graph.interface import input_tensors, output_shape
from qiln.graph.packed import Unpacker
from qiln.graph.verify import verify
from qiln.info import Output
from qiln.store.cache import FORMAT_VERSION
from qiln.tensor import Tensor

_INPUT_TYPES = {"float32": ir.DataType.FLOAT, "int64": ir.DataType.INT64}


def build_model(graph: ops.BlockGraph, dialect: Dialect | None = None) -> ir.Model:
    """Each weight is an initializer with an `ir.LazyTensor`."""
    return _Model(graph, dialect or Dialect()).build()


class _Model(Context):
    def __init__(self, graph: ops.BlockGraph, dialect: Dialect) -> None:
        self.graph, self.form = graph, graph.declared.form
        self.dialect = dialect
        self.main = Builder(self._initializer, dialect.literal)
        self.inputs = _graph_inputs(graph)
        self.values = dict(self.inputs)
        self.initializers: dict[str, ir.Value] = {}
        self.functions: dict[Hashable, ir.Function] = {}
        self.unpacker = Unpacker(self.main, self.initializers, self.functions, dialect.opset)
        self.variants: Counter[str] = Counter()
        self._columns: dict[Output, list[ir.Value]] = {}
        self._shared: dict[Hashable, Sequence[ir.Value]] = {}

    def build(self) -> ir.Model:
        info, widths = self.graph.info, verify(self.graph)
        self._add_positions()
        for op in self.graph.ops:
            self._add_op(op, widths[op.out])
        declared = self.graph.declared
        self._columns[declared.result] = [self.values[self.graph.ops[-1].out]]
        outputs = [
            self._output(self._columns[output], declared.outputs[output], name)
            for output, name in info.output_tensors(declared).items()
        ]
        pasts = [value for name, value in self.inputs.items() if name.startswith("past_")]
        if self.graph.declared.borrows_kv:
            pasts = []
        caches = [self.values[str(past.name)] for past in pasts]
        caches = [self.main.op("Identity", x) if x in pasts else x for x in caches]
        for cache, past in zip(caches, pasts, strict=True):
            cache.name = f"{past.name}_RetainedState"
            cache.type, cache.shape = past.type, past.shape
        graph = ir.Graph(
            list(self.inputs.values()),
            [*outputs, *caches],
            nodes=self.main.nodes,
            initializers=list(self.initializers.values()),
            opset_imports=self._opsets(self.main),
            name=self.graph.declared.name,
        )
        metadata = {
            layout.FORMAT_KEY: str(FORMAT_VERSION),
            layout.GRAPH_KEY: self.graph.declared.name,
            layout.INFO_KEY: msgspec.json.encode(info).decode(),
        }
        return ir.Model(
            graph,
            ir_version=self.dialect.ir_version,
            producer_name="qiln",
            functions=list(self.functions.values()),
            metadata_props=metadata if self.dialect.block_functions else None,
        )

    def _output(self, parts: Sequence[ir.Value], width: int, name: str) -> ir.Value:
        shape = output_shape(self.graph.declared, width)
        x = self.main.op("Concat", *parts, axis=2) if parts[1:] else parts[0]
        output = self.main.reshape(x, 0, width) if len(shape) == 2 else self.main.op("Identity", x)
        return _declare(output, name, ir.DataType.FLOAT, shape)

    def _add_positions(self) -> None:
        b, values = self.main, self.values
        if self.form == "cacheless":
            (values["position_ids"],) = self.shared("Positions", None, ["attention_mask"], _count)
        values.setdefault("rotary_positions", values["position_ids"])
        if not self.graph.declared.generates:  # where the caller has no say, both are zero
            for name in sorted({"token_type_ids", "pool_from"} - values.keys()):
                values[name] = b.ints([[0]])
        if "past_key.0" not in values:
            values["key_positions"] = values["position_ids"]
            values["context"] = b.size(values["position_ids"], 1)
        else:
            values["context"] = b.size(values["past_key.0"], 2)
            values["key_positions"] = b.unsqueeze(b.count_to(values["context"]), 0)

    def _add_op(self, op: ops.Op, width: int) -> None:
        settings = {path: leaf for path, leaf in leaves(op) if path != "out"}
        operands: dict[str, ir.Value | Tensor] = {}
        for path, leaf in list(settings.items()):
            if isinstance(leaf, Tensor) or path in op.operands():
                operands[path] = leaf if isinstance(leaf, Tensor) else self.values[str(leaf)]
                del settings[path]
        operands.update(op.implicit_inputs(self))
        if any(path.endswith("lora.scales") for path in settings):
            operands["lora_ids"] = self.values["lora_ids"]
        attributes = {path: _attribute(leaf) for path, leaf in settings.items()}
        attributes[layout.OPERANDS] = list(operands)
        self.main.scope = op.out
        name = layout.BLOCK_DOMAIN, type(op).__name__
        value, *caches = self._call(name, operands, attributes, op.emit, width)
        value.name = op.out
        self.values[op.out] = value
        if output := op.side_output:
            self._columns.setdefault(output, []).append(caches.pop() if caches else value)
        if caches:
            self.values.update(zip(op.retained, caches, strict=True))

    def shared(
        self, name: str, variant: Hashable, inputs: Sequence[str], emit: Emit
    ) -> Sequence[ir.Value]:
        if (name, variant) not in self._shared:
            self.main.scope = name
            helper = layout.HELPER_DOMAIN, name
            self._shared[name, variant] = self._call(helper, self.pick(*inputs), {}, emit, 0)
        return self._shared[name, variant]

    def _call(
        self,
        name: tuple[str, str],
        operands: Mapping[str, ir.Value | Tensor],
        attributes: Mapping[str, Any],
        emit: Emit,
        width: int,
    ) -> Sequence[ir.Value]:
        if not self.dialect.block_functions:
            given = {key: each for key, each in operands.items() if isinstance(each, ir.Value)}
            return emit(Body(self.main, self.dialect, given, width))
        # A body has no branches, so each variant of an op is a function: Norm, Norm_2, ...
        given = {key: ir.Value(name=key) for key in operands}
        weights = {x.name: given[key] for key, x in operands.items() if isinstance(x, Tensor)}
        b = Builder(lambda tensor: weights[tensor.name], self.dialect.literal)
        outputs = emit(Body(b, self.dialect, given, width))
        content = name, tuple(operands), tuple(attributes), tuple(map(_content, b.nodes))
        if content not in self.functions:
            domain, kind = name
            self.variants[kind] += 1
            inputs = list(given.values())
            self.functions[content] = ir.Function(
                domain,
                kind if self.variants[kind] == 1 else f"{kind}_{self.variants[kind]}",
                graph=ir.Graph(inputs, outputs, nodes=b.nodes, opset_imports=self._opsets(b)),
                attributes=[ir.Attr(key, ir.AttributeType.UNDEFINED, None) for key in attributes],
            )
        function = self.functions[content]
        inputs = [self._initializer(x) if isinstance(x, Tensor) else x for x in operands.values()]
        return self.main.node(
            function.name, inputs, attributes, domain=function.domain, outputs=len(outputs)
        )

    def _opsets(self, b: Builder) -> dict[str, int]:
        return {node.domain: 1 for node in b.nodes} | {"": self.dialect.opset}

    def _initializer(self, tensor: Tensor) -> ir.Value:
        if tensor.packing and len(tensor.shape) == 2 and self.dialect.block_functions:
            return self.unpacker.value(tensor, tensor.packing)
        if tensor.name not in self.initializers:
            dtype, shape = DATA_TYPES[tensor.dtype], ir.Shape(tensor.shape)
            lazy = ir.LazyTensor(lambda: ir.Tensor(tensor.read()), dtype, shape, name=tensor.name)
            self.initializers[tensor.name] = ir.Value(name=tensor.name, const_value=lazy)
        return self.initializers[tensor.name]


def _count(body: Body) -> Sequence[ir.Value]:
    return [body.b.positions_of(body["attention_mask"])]


def _graph_inputs(graph: ops.BlockGraph) -> dict[str, ir.Value]:
    return {
        name: _declare(ir.Value(), name, _INPUT_TYPES[dtype], shape)
        for name, (dtype, shape) in input_tensors(graph.info, graph.declared).items()
    }


def _declare(
    value: ir.Value, name: str, dtype: ir.DataType, shape: Sequence[str | int]
) -> ir.Value:
    value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
    return value


def _attribute(leaf: Leaf) -> Any:
    if isinstance(leaf, tuple):
        return [each if type(each) is int else float(each) for each in leaf]
    return int(leaf) if isinstance(leaf, bool) else leaf


def _content(node: ir.Node) -> Hashable:
    """Equal for nodes that do the same at the same place of two bodies."""
    settings = tuple((key, _setting(each.value)) for key, each in node.attributes.items())
    return node.domain, node.op_type, tuple(each and each.name for each in node.inputs), settings


def _setting(value: Any) -> Hashable:
    if isinstance(value, ir.Graph):
        return tuple(map(_content, value))
    array = np.asarray(value.numpy() if isinstance(value, ir.Tensor) else value)
    return array.dtype.str, array.shape, array.tobytes()
