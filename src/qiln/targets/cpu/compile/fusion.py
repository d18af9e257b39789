"""Rewrites block ops into fewer, wider ones, so that threads meet less often."""

from collections import Counter
from dataclasses import dataclass, replace

from qiln.graph import ops
from qiln.graph.ops.recurrent import Recurrent
from qiln.models.spec import Activation


@dataclass(frozen=True)
class Branch:
    out: str
    first: ops.Linear
    kind: Activation | None = None
    second: ops.Linear | None = None


@dataclass(frozen=True)
class Project:
    """Every projection of one value, each with its activation."""

    x: str
    branches: tuple[Branch, ...]


@dataclass(frozen=True)
class KeepRows:
    """The rows are dropped here. The graph's own SelectRows is then only another name."""

    values: tuple[str, ...]
    first: bool  # each chunk's first row is wanted, not its last ones


Fused = ops.Op | Project | KeepRows


def reads(op: Fused) -> tuple[str, ...]:
    if isinstance(op, Project):
        return (op.x,)
    return op.values if isinstance(op, KeepRows) else op.inputs


def writes(op: Fused) -> tuple[str, ...]:
    if isinstance(op, Project):
        return tuple(branch.out for branch in op.branches)
    return () if isinstance(op, KeepRows) else (op.out,)


def only_renames(op: Fused) -> bool:
    """Whether KeepRows has done all of the op's work."""
    picks_rows = isinstance(op, ops.Pool) and op.kind not in ("mean", "max")
    return picks_rows or isinstance(op, ops.SelectRows)


def fuse(block_ops: tuple[ops.Op, ...]) -> list[Fused]:
    if only_renames(last := block_ops[-1]):  # the result needs a buffer of its own
        block_ops += (ops.Adjust(f"{last.out}.copy", last.out),)
    return _select_early(_fuse_projections(block_ops))


def _fuse_projections(block_ops: tuple[ops.Op, ...]) -> list[Fused]:
    uses = Counter(name for op in block_ops for name in op.inputs)
    groups: dict[str, dict[str, Branch]] = {}
    group_of: dict[str, dict[str, Branch]] = {}
    order: list[ops.Op | tuple[str, dict[str, Branch]]] = []
    for op in block_ops:
        if isinstance(op, ops.GiveKv):
            groups = {}  # or the keys and values of every layer would be held at once
        if isinstance(op, ops.Linear):
            if op.x not in groups:
                order.append((op.x, groups.setdefault(op.x, {})))
            group = group_of[op.out] = groups[op.x]
            group[op.out] = Branch(op.out, op)
        elif isinstance(op, ops.Activate) and _absorbs(op, group_of, uses):
            group = group_of[op.x]
            second = None if op.factor is None else group.pop(op.factor).first
            group[op.out] = replace(group.pop(op.x), out=op.out, kind=op.kind, second=second)
        else:
            order.append(op)
    return [
        Project(item[0], tuple(item[1].values())) if isinstance(item, tuple) else item
        for item in order
    ]


def _absorbs(op: ops.Activate, group_of: dict[str, dict[str, Branch]], uses: Counter[str]) -> bool:
    """Whether the activation alone reads its inputs, and they are projections of one value."""
    return op.x in group_of and all(
        uses[name] == 1 and group_of.get(name) is group_of[op.x] for name in op.inputs
    )


def _select_early(fused: list[Fused]) -> list[Fused]:
    """Once the last KV and state are written, only the rows that are wanted need go on."""
    selector = next(filter(only_renames, fused), None)
    if selector is None:  # all the rows are pooled
        return fused
    first = isinstance(selector, ops.Pool) and selector.kind == "first"
    cut = 1 + max((i for i, op in enumerate(fused) if _is_read_by_other_rows(op)), default=0)
    needed = {name for op in fused[cut:] for name in reads(op)}
    live = tuple(name for op in fused[:cut] for name in writes(op) if name in needed)
    return [*fused[:cut], KeepRows(live, first), *fused[cut:]]


def _is_read_by_other_rows(op: Fused) -> bool:
    if isinstance(op, ops.Attention):
        return op.k is not None
    both_ways = ops.Unfold | ops.Convolutions | ops.RelativeAttention
    return isinstance(op, Recurrent | ops.GiveKv | ops.LatentAttention | both_ways)
