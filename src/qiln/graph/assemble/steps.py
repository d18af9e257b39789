"""Assembles the steps that towers and audio encoders have before their layers, and after them."""

from dataclasses import replace
from math import prod

import numpy as np

from qiln.graph import ops
from qiln.graph.assemble.parts import Parts
from qiln.graph.assemble.query_pool import add_query_pool
from qiln.graph.weights import derived
from qiln.models.towers.spec import (
    AddPositions,
    FirstRow,
    Merge,
    Normalize,
    PoolByQuery,
    Project,
    Standardize,
    Step,
    UnitLength,
)
from qiln.tensor import Tensor, transposed


class Steps(Parts):
    """`width` is that of the latest value."""

    def step(self, out: str, x: str, step: Step) -> str:
        match step:
            case Project():
                return self._project(out, x, step)
            case FirstRow():
                return self.add(ops.Pool(out, x, "first"))
            case PoolByQuery():
                return add_query_pool(self, out, x, step)
            case UnitLength():
                return self.add(ops.UnitLength(out, x))
            case Normalize():
                return self.norm(out, x, step.norm, step.module, self.width)
            case Standardize():
                return self._standardize(out, x, step)
            case AddPositions():
                table = self._table(step)
                if step.class_token:
                    table = _with_first(table, self.weights.take(step.class_token, (self.width,)))
                table = replace(table, name=f"{out}.weight")
                return self.add(ops.AddTableRows(out, x, table, step.taps))
            case Merge():
                self.width *= 1 if step.kind == "mean" else step.count
                return self.add(ops.MergeRows(out, x, step.count, step.kind))

    def _table(self, step: AddPositions) -> Tensor:
        if isinstance(step.rows, int):
            return self.weights.take(f"{step.module}.weight", (step.rows, self.width))
        stored = self.weights.take(f"{step.module}.weight", (*step.rows, self.width))
        shape = prod(step.rows), self.width
        return derived(stored, shape, lambda values: values.reshape(shape))

    def _standardize(self, out: str, x: str, step: Standardize) -> str:
        shape, factor = (self.width,), step.factor
        mean, scale = self.weights.take(step.mean, shape), self.weights.take(step.scale, shape)
        weight = Tensor(f"{out}.weight", shape, "float32", lambda: scale.as_float32() * factor)
        bias = Tensor(
            f"{out}.bias", shape, "float32", lambda: -mean.as_float32() * scale.as_float32()
        )
        return self.add(ops.Scale(out, x, weight, bias))

    def _project(self, out: str, x: str, step: Project) -> str:
        shape = step.width, self.width
        stored = (step.width, *step.kernel) if step.kernel else shape
        weight = self.weights.take(f"{step.module}.weight", stored[:: -1 if step.transposed else 1])
        if step.transposed:
            weight = transposed(weight)
        if step.kernel:
            weight = derived(weight, shape, lambda values: values.reshape(shape))
        projection = self.projection(out, step.module, weight, step.bias)
        x = self.add(ops.Linear(out, x, projection, "router" if step.exact else "body"))
        self.width = step.width
        if step.activation is None:
            return x
        return self.add(ops.Activate(f"{out}.activated", x, step.activation))


def _with_first(table: Tensor, added: Tensor) -> Tensor:
    def read() -> np.ndarray:
        rows = table.as_float32().copy()
        rows[0] += added.as_float32()
        return rows

    return Tensor(table.name, table.shape, "float32", read)
