"""What the assemblers build with. Methods that add an op return the name of its value."""

from collections.abc import Container
from copy import copy
from dataclasses import replace
from math import inf

from qiln.adapters.fingerprint import fingerprint
from qiln.errors import CheckpointError
from qiln.graph import ops
from qiln.graph.ops.recurrent import Recurrent
from qiln.graph.weights import Rows, Weights, pick_rows
from qiln.info import Input, KvShape, NormSite, Site
from qiln.models import Translation
from qiln.models.names import Fused, WeightNames
from qiln.models.spec import NormSpec
from qiln.tensor import Tensor, transposed


class Parts:
    """The ops and adapter sites so far. A site has the name of its op."""

    def __init__(
        self, translation: Translation, weights: Weights, graph: str | None = None
    ) -> None:
        """The names of a `graph` that is not the main one begin with its own."""
        self.spec = translation.spec
        self.names, self.width = translation.names, translation.spec.width
        self.graph, self.prefix = graph, f"{graph}." if graph else ""
        self.weights = weights
        self.ops: list[ops.Op] = []
        self.sites: list[Site] = []
        self.norms: list[NormSite] = []
        self.kv: dict[int, KvShape] = {}  # by the writing layer's index; ~index for its indexer
        self.cross: list[KvShape] = []
        self.alignment_heads = (
            translation.encoder.source.alignment_heads if translation.encoder else ()
        )
        self.states: list[tuple[int, ...]] = []
        self.distance_biases: Tensor | None = None  # shared by all layers
        self._clamped: dict[tuple[str, float, float], str] = {}

    def add(self, op: ops.Op) -> str:
        self.ops.append(op)
        if isinstance(op, Recurrent):
            self.states.append(op.state_shape)
        return op.out

    def inputs(self) -> tuple[Input, ...]:
        """Those that the ops so far cannot do without."""
        kinds = {type(op) for op in self.ops}
        attention = [op for op in self.ops if isinstance(op, ops.Attention)]
        needed: dict[Input, bool] = {
            "input_ids": ops.Embed in kinds,
            "rows": ops.TakeRows in kinds,
            "row_mask": {ops.Embed, ops.TakeRows} <= kinds,
            "rotary_positions": self.rotary_axes() > 1,
            "table_rows": ops.AddTableRows in kinds,
            "table_weights": ops.AddTableRows in kinds,
            "visible_until": any(op.two_way_spans for op in attention),
            "row_padding": any(isinstance(x, ops.Convolutions) and x.steps > 1 for x in self.ops),
            "segment_ids": any(op.within_segments for op in attention),
        }
        return tuple(name for name, is_needed in needed.items() if is_needed)

    def rotary_axes(self) -> int:
        ropes = (op for op in self.ops if isinstance(op, ops.Rope))
        return 1 + max((axis for op in ropes for axis in op.axes or ()), default=0)

    def under_root(self, module: str) -> str:
        return f"{self.names.root}.{module}"

    def norm(self, out: str, x: str, spec: NormSpec | None, module: str, size: int) -> str:
        if spec is None:
            return x
        gain, bias = (
            replace(self.weights.take(f"{module}.{kind}", (size,)), name=f"{out}.{kind}")
            if wanted
            else None
            for kind, wanted in (("weight", spec.gain), ("bias", spec.bias))
        )
        if spec.gain:
            self.norms.append(NormSite(out, module, size, spec.gain_offset, self.graph))
        return self.add(ops.Norm(out, x, spec.kind, size, spec.eps, gain, bias, spec.gain_offset))

    def embed(self, table: Tensor, table_print: str = "") -> str:
        out, (vocab, width) = f"{self.prefix}embed", table.shape
        module = self.under_root(self.names.embedding)
        site = Site(out, module, vocab, width, ((0, width),), embedding=True, graph=self.graph)
        self.sites.append(replace(site, fingerprint=table_print or fingerprint(table)))
        return self.add(ops.Embed(out, out, table, self.spec.embedding.scale))

    def add_positions(self, x: str) -> str:
        embedding, out = self.spec.embedding, f"{self.prefix}positions"
        if embedding.positions is None:
            return x
        shape = embedding.positions + embedding.position_offset, self.spec.width
        table = self.weights.take(f"{self.under_root(self.names.positions)}.weight", shape)
        table = replace(table, name=f"{out}.weight")
        offset, padding = embedding.position_offset, embedding.padding_id
        return self.add(ops.AddPositions(out, x, table, offset, padding))

    def clamp(self, out: str, x: str, key: str) -> str:
        """Between the tensors `key`_min and _max. Projections that share an input run as one."""
        low, high = (
            self.weights.take(f"{key}_{end}", ()).as_float32().item() for end in ("min", "max")
        )
        if not low <= high:
            raise CheckpointError(f"{key}_min and _max are {low} and {high}; the file is damaged")
        if (low, high) == (-inf, inf):
            return x
        if (x, low, high) not in self._clamped:
            bounds = max(low, -1e38), min(high, 1e38)  # a graph's settings are finite
            self._clamped[x, low, high] = self.add(ops.Adjust(out, x, bounds=bounds))
        return self._clamped[x, low, high]

    def linear(self, out: str, x: str, module: str, shape: tuple[int, int]) -> str:
        """By a module under the root, which has no bias."""
        module = self.under_root(module)
        weight = self.weights.take(f"{module}.weight", shape)
        return self.add(ops.Linear(out, x, self.projection(out, module, weight)))

    def projection(
        self, site: str, module: str, weight: Tensor, bias: bool = False, rows: Rows | None = None
    ) -> ops.Projection:
        """Makes a site of some `rows` of a module, whose whole `weight` is given."""
        outputs, inputs = weight.shape
        rows = rows or ((0, outputs),)
        self.sites.append(Site(site, module, inputs, outputs, rows, graph=self.graph))
        offsets = None
        if bias:
            offsets = self.weights.take(f"{module}.bias", (outputs,))
            offsets = replace(pick_rows(offsets, rows), name=f"{site}.bias")
        return ops.Projection(
            site, replace(pick_rows(weight, rows), name=f"{site}.weight"), offsets
        )


class Layer:
    """Names the ops, and finds the weights, of one layer."""

    def __init__(self, parts: Parts, index: int, names: WeightNames | None = None) -> None:
        self.parts, self.index = parts, index
        self.names, self.width = names or parts.names, parts.width
        self.module = parts.under_root(f"{self.names.layers}.{index}")
        self._prefix, self._fused = f"{parts.prefix}layers.{index}", self.names.fused

    def within(self, part: str, projections: tuple[Fused, ...], module: str = "") -> "Layer":
        """A block of the layer that has its own projections, and may have its own module."""
        block = copy(self)
        block._prefix, block._fused = self.name(part), projections
        block.module = f"{self.module}.{module}" if module else self.module
        return block

    def name(self, part: str) -> str:
        return f"{self._prefix}.{part}"

    def tensor(self, part: str, key: str, *shape: int) -> Tensor:
        taken = self.parts.weights.take(f"{self.module}.{key}", shape)
        return replace(taken, name=f"{self.name(part)}.weight")

    def norm(self, part: str, x: str, spec: NormSpec | None, module: str, size: int = 0) -> str:
        module = f"{self.module}.{module}"
        return self.parts.norm(self.name(part), x, spec, module, size or self.width)

    def linears(
        self,
        x: str,
        inputs: int,
        bias: bool | Container[str],
        sensitive: Container[str] = (),
        /,
        **outputs: int,
    ) -> list[str]:
        """Adds projections of one input. They are named as in WeightNames, and may be fused.

        `bias` may name those that have one. The `sensitive` ones are narrow gates, which cost
        little to keep unrounded, as routers are.
        """
        values = []
        for part, count in outputs.items():
            fused = next((fused for fused in self._fused if part in fused.parts), None)
            fused = fused or Fused(getattr(self.names, part), (part,))
            module, total = f"{self.module}.{fused.module}", sum(outputs[p] for p in fused.parts)
            if self.names.transposed:
                weight = transposed(self.parts.weights.take(f"{module}.weight", (inputs, total)))
            else:
                weight = self.parts.weights.take(f"{module}.weight", (total, inputs))
            before = sum(outputs[p] for p in fused.parts[: fused.parts.index(part)])
            starts = range(before // fused.groups, total, total // fused.groups)
            rows = tuple((start, start + count // fused.groups) for start in starts)
            biased = bias if isinstance(bias, bool) else part in bias
            projection = self.parts.projection(self.name(part), module, weight, biased, rows)
            given = self._clamp(part, x, module, "input")
            linear = ops.Linear(
                projection.site, given, projection, "router" if part in sensitive else "body"
            )
            values.append(self._clamp(part, self.parts.add(linear), module, "output"))
        return values

    def _clamp(self, part: str, x: str, module: str, side: str) -> str:
        if not self.names.clamped:
            return x
        return self.parts.clamp(
            self.name(f"{part}_{side}"), x, f"{module.rpartition('.')[0]}.{side}"
        )
