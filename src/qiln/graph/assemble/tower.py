"""Assembles the vision graph, from patches to rows for the decoder, or to one vector."""

from qiln.graph import ops
from qiln.graph.assemble.layer import add_layer
from qiln.graph.assemble.parts import Layer
from qiln.graph.assemble.steps import Steps
from qiln.graph.weights import Weights
from qiln.info import VISION, GraphInfo
from qiln.models import Translation
from qiln.models.towers.spec import Step, TowerSpec


class Tower(Steps):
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
            x = self.step(f"{self.prefix}{part}.{index}", x, step)
        return x
