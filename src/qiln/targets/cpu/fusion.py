"""Rewrites block ops into fewer, wider ones, so that threads meet less often."""

from collections import Counter
from dataclasses import dataclass, replace

from qiln.graph import ops


@dataclass(frozen=True)
class Branch:
    out: str
    first: ops.Projection
    kind: ops.ActivationKind | None = None
    second: ops.Projection | None = None


@dataclass(frozen=True)
class Project:
    """Every projection of one value that is stored in one format, with its activation."""

    x: str
    role: str
    branches: tuple[Branch, ...]


@dataclass(frozen=True)
class KeepRows:
    """The rows are dropped here. The graph's own SelectRows is then only another name."""

    values: tuple[str, ...]


Fused = ops.Op | Project | KeepRows


def reads(op: Fused) -> tuple[str, ...]:
    if isinstance(op, Project):
        return (op.x,)
    return op.values if isinstance(op, KeepRows) else ops.inputs_of(op)


def writes(op: Fused) -> tuple[str, ...]:
    if isinstance(op, Project):
        return tuple(branch.out for branch in op.branches)
    return () if isinstance(op, KeepRows) else (op.out,)


def fuse(block_ops: tuple[ops.Op, ...]) -> list[Fused]:
    return _select_early(_fuse_projections(block_ops))


def _fuse_projections(block_ops: tuple[ops.Op, ...]) -> list[Fused]:
    uses = Counter(name for op in block_ops for name in ops.inputs_of(op))
    groups: dict[tuple[str, str], dict[str, Branch]] = {}
    group_of: dict[str, dict[str, Branch]] = {}
    order: list[ops.Op | tuple[str, str]] = []
    for op in block_ops:
        if isinstance(op, ops.Linear):
            key = (op.x, op.role)
            if key not in groups:
                order.append(key)
            group = group_of[op.out] = groups.setdefault(key, {})
            group[op.out] = Branch(op.out, op.projection)
        elif isinstance(op, ops.Activate) and _absorbs(op, group_of, uses):
            group = group_of[op.x]
            second = None if op.factor is None else group.pop(op.factor).first
            group[op.out] = replace(group.pop(op.x), out=op.out, kind=op.kind, second=second)
        else:
            order.append(op)
    return [
        Project(*item, tuple(groups[item].values())) if isinstance(item, tuple) else item
        for item in order
    ]


def _absorbs(op: ops.Activate, group_of: dict[str, dict[str, Branch]], uses: Counter[str]) -> bool:
    """Whether the activation alone reads its inputs, and they are projections of one value."""
    return op.x in group_of and all(
        uses[name] == 1 and group_of.get(name) is group_of[op.x] for name in ops.inputs_of(op)
    )


def _select_early(fused: list[Fused]) -> list[Fused]:
    """Once the last layer has its keys and values, only rows that want logits need go on."""
    attentions = [i for i, op in enumerate(fused) if isinstance(op, ops.Attention)]
    cut = max(attentions, default=0) + 1
    needed = {name for op in fused[cut:] for name in reads(op)}
    live = tuple(name for op in fused[:cut] for name in writes(op) if name in needed)
    return [*fused[:cut], KeepRows(live), *fused[cut:]]
