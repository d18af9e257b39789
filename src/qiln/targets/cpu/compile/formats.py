"""Which format each part of a model gets, and which to try next when one is too coarse."""

from dataclasses import dataclass, replace

from qiln.graph import ops
from qiln.info import ENCODER, VISION
from qiln.targets.cpu.compile.convolutions import calibrated_matrices
from qiln.targets.cpu.run.resources import least_weight_bytes

_FINER = {"q6": "q8", "checkpoint": "q8", "q8": "exact"}


@dataclass(frozen=True)
class Formats:
    weights: str
    # In a sparse model, the matrices that every token meets. They are few, and their errors reach
    # the routers, where they send tokens to other experts.
    dense: str | None = None
    tower: str | None = None
    encoder: str | None = None  # beside a decoder

    @classmethod
    def named(cls, weights: str, model: ops.BlockModel) -> "Formats":
        info = model.info
        encodes = any(graph.name == ENCODER for graph in info.graphs[1:])
        return cls(weights, None, weights if info.pictures else None, weights if encodes else None)

    @property
    def parts(self) -> dict[str, str]:
        return {part: format for part, format in vars(self).items() if format}

    def finer_main(self, model: ops.BlockModel) -> "Formats | None":
        finer = _FINER.get(self.weights)
        if finer is None:
            return None
        if self.dense is None and any(isinstance(op, ops.Experts) for op in model.graph().ops):
            return replace(self, dense=finer)
        return replace(self, weights=finer, dense=None)

    def finer_tower(self) -> "Formats | None":
        if self.encoder in _FINER:
            return replace(self, encoder=_FINER[self.encoder])
        return replace(self, tower=_FINER[self.tower]) if self.tower in _FINER else None

    def exceptions(self, model: ops.BlockModel) -> dict[str, str]:
        """The matrices that are not left to `weights`, by name."""
        found = dict.fromkeys(_projections(model.graph()), self.dense) if self.dense else {}
        if self.tower:
            found |= dict.fromkeys(_projections(model.graph(VISION)), self.tower)
        if self.encoder:
            found |= dict.fromkeys(_projections(model.graph(ENCODER)), self.encoder)
        return found

    def least_bytes(self, model: ops.BlockModel) -> int:
        return least_weight_bytes(model.info, self.weights)


def _projections(graph: ops.BlockGraph) -> list[str]:
    stacks = (op for op in graph.ops if isinstance(op, ops.Convolutions))
    names = [weight.name for op in stacks for weight in calibrated_matrices(op)]
    by_head = (op for op in graph.ops if isinstance(op, ops.LinearByHead))
    names += [each.weight.name for op in by_head for each in op.projections]
    return names + [op.projection.weight.name for op in graph.ops if isinstance(op, ops.Linear)]
