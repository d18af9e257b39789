"""Assembles the vision graph, from patches to rows for the decoder, or to one vector."""

from dataclasses import replace
from math import prod

import numpy as np

from qiln.graph import ops
from qiln.graph.assemble.layer import add_layer
from qiln.graph.assemble.parts import Layer, Parts
from qiln.graph.assemble.query_pool import add_query_pool
from qiln.graph.weights import Weights, derived, transposed
from qiln.info import VISION, GraphInfo
from qiln.models import Translation
from qiln.models.towers.spec import (
    AddPositions,
    FirstRow,
    Merge,
    Normalize,
    PoolByQuery,
    Project,
    Standardize,
    Step,
    TowerSpec,
    UnitLength,
)
from qiln.tensor import Tensor


class Tower(Parts):
    """`width` is that of the latest value."""

    def __init__(self, translation: Translation, tower: TowerSpec, weights: Weights) -> None:
        super().__init__(translation, weights, VISION)
        self.tower, self.names, self.width = tower, tower.names, tower.patch_width

    def build(self) -> GraphInfo:
        tower = self.tower
        x = self.add(ops.TakeRows(f"{self.prefix}patches", None, self.width))
        x = self._steps("before", x, tower.before)
        states, width = [], self.width
        for index, layer in enumerate(tower.layers):
            x = add_layer(Layer(self, index), x, layer)
            states.append(x)
        x = self._steps("after", x, tower.after)
        for index, part in enumerate(tower.deepstack):
            name, joined, self.width = f"deepstack.{index}", self.width, width
            y = self._steps(name, states[part.layer], part.steps)
            x = self.add(ops.JoinColumns(f"{self.prefix}{name}.joined", x, y))
            self.width += joined
        merge = next((op.count for op in self.ops if isinstance(op, ops.MergeRows)), None)
        return GraphInfo(
            VISION,
            self.inputs(),
            {"hidden" if merge else "pooled": self.width},
            row_width=tower.patch_width,
            whole_inputs=True,
            form="cacheless",
            length=tower.most_patches,
            rotary_axes=self.rotary_axes(),
            table_taps=sum(op.taps for op in self.ops if isinstance(op, ops.AddTableRows)),
            merge=merge or 1,
        )

    def _steps(self, part: str, x: str, steps: tuple[Step, ...]) -> str:
        for index, step in enumerate(steps):
            x = self._step(f"{self.prefix}{part}.{index}", x, step)
        return x

    def _step(self, out: str, x: str, step: Step) -> str:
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
