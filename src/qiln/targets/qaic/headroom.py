"""Keeps a residual stream inside float16, where Gemma's grows to several times the largest value.

Only norms read such a stream, and they give the same result at any scale. So the card holds it
divided by a power of two, which rounds nothing, where clipping it would change the answer.
"""

from collections import Counter
from dataclasses import replace

from qiln.graph import ops
from qiln.tensor import Tensor

HEADROOM = 32
FLOAT16_MAX = 65504.0
_LEAST_EPS = 2.0**-24  # float16's smallest value: a row of zeros must not become NaN


def with_headroom(graph: ops.BlockGraph) -> ops.BlockGraph:
    """Changes only a stream whose branches have a norm both before and after them."""
    norms = {op.out: op for op in graph.ops if isinstance(op, ops.Norm)}
    normed = {op.x for op in norms.values()}
    uses = Counter(name for op in graph.ops for name in op.inputs)
    small: set[str] = set()  # the values that are held divided
    done: dict[str, ops.Op] = {}

    def add(op: ops.Op) -> str:
        done[op.out] = op
        return op.out

    def divided(name: str) -> str:
        norm = done.get(name)
        if name in small:
            return name
        if isinstance(norm, ops.Norm) and norm.bias is None and uses[name] == 1:
            return add(_with_less_gain(norm))  # its own output could overflow
        return add(ops.Adjust(f"{name}.divided", name, 1 / HEADROOM))

    def restored(name: str, out: str) -> str:
        return add(ops.Adjust(out, name, HEADROOM, (-FLOAT16_MAX, FLOAT16_MAX)))

    for op in graph.ops:
        held = {field: name for field in op.operands() if (name := getattr(op, field)) in small}
        if isinstance(op, ops.AddResidual) and (held or (op.branch in norms and op.x in normed)):
            small.add(add(replace(op, x=divided(op.x), branch=divided(op.branch))))
        elif held and isinstance(op, ops.Norm):
            add(replace(op, eps=max(op.eps / HEADROOM**2, _LEAST_EPS)))
        elif held and isinstance(op, ops.Scale) and op.bias is not None:
            add(replace(op, weight=_times(op.weight, HEADROOM)))
        elif held and _only_scales(op):
            small.add(add(op))
        elif held and isinstance(op, ops.Linear) and op.projection.bias is None:
            restored(add(replace(op, out=f"{op.out}.divided")), op.out)
        else:
            whole = {field: restored(name, f"{name}.restored") for field, name in held.items()}
            add(replace(op, **whole))
    if (result := graph.ops[-1].out) in small:
        restored(result, f"{result}.restored")
    return replace(graph, ops=tuple(done.values()))


def _only_scales(op: ops.Op) -> bool:
    if isinstance(op, ops.Adjust):
        return op.bounds is None and op.soft_cap is None
    return isinstance(op, ops.Scale | ops.SelectRows | ops.MergeRows)


def _times(tensor: Tensor, factor: float) -> Tensor:
    name = f"{tensor.name}.times_{factor}"
    return Tensor(name, tensor.shape, "float32", lambda: tensor.as_float32() * factor)


def _with_less_gain(norm: ops.Norm) -> ops.Norm:
    name = f"{norm.out}.divided_gain"
    weight = Tensor(name, (norm.size,), "float32", lambda: norm.gain() / HEADROOM)
    return replace(norm, weight=weight, weight_offset=0.0)
