"""Checks that a graph is whole and that its sizes agree, so that targets can rely on both."""

from qiln.graph import ops
from qiln.graph.fields import leaves
from qiln.graph.ops.base import Claims, need
from qiln.tensor import Tensor


def verify(graph: ops.BlockGraph) -> dict[str, int]:
    """Returns the width of every value. A ValueError names the first fault."""
    info, declared = graph.info, graph.declared
    claims = Claims(info, declared)
    widths: dict[str, int] = {}
    selected: set[str] = set()  # the values that have only the rows that are wanted
    merges = False
    for op in graph.ops:
        selects = isinstance(op, ops.SelectRows | ops.Pool | ops.MergeRows)
        tensors = [leaf for _, leaf in leaves(op) if isinstance(leaf, Tensor)]
        try:
            need(op.out not in widths, "is defined twice")
            need(all(name in widths for name in op.inputs), "reads a value that is not defined")
            need(all(0 not in tensor.shape for tensor in tensors), "has an empty weight")
            need(selected or not isinstance(op, ops.SideOutput), "comes before SelectRows")
            if merges and isinstance(op, ops.MergeRows):
                need(op.x not in selected, "merges rows twice")
            elif selected:
                need(not (op.needs_every_row or selects), "comes after SelectRows")
                need(selected.issuperset(op.inputs), "reads a value from before SelectRows")
            widths[op.out] = op.width(claims, [widths[name] for name in op.inputs])
        except ValueError as fault:
            raise ValueError(f"{type(op).__name__} {op.out!r} {fault}") from None
        merges |= isinstance(op, ops.MergeRows)
        if selected or selects:
            selected.add(op.out)
    need(selected, "there is no SelectRows")
    last, pools = graph.ops[-1], [op.kind for op in graph.ops if isinstance(op, ops.Pool)]
    result = "hidden" if merges or pools == ["none"] else "pooled" if pools else "logits"
    skips = sum(op.skip for op in graph.ops if isinstance(op, ops.Convolutions))
    need(skips == declared.skip, "it does not skip the rows that it declares")
    need(merges or declared.merge == 1, "it merges no rows")
    outputs = [(result, widths[last.out]), *claims.side_outputs.items()]
    need(not isinstance(last, ops.SideOutput), "it does not end in its result")
    need(outputs == list(declared.outputs.items()), "its outputs are not those that it declares")
    need(result != "logits" or declared.width == info.vocab_size, "it does not end in logits")
    need(not claims.unread, f"nothing reads its input {min(claims.unread, default='')}")
    need(claims.row_columns == declared.row_width, "nothing takes some columns of its rows")
    claimed = len(claims.windows), claims.states
    need(claimed == (len(declared.kv), len(declared.states)), "some layers are missing")
    need(any(claimed) or declared.whole_inputs, "some layers are missing")
    cross = info.main.cross if "memory" in declared.outputs else declared.cross
    need(tuple(claims.cross) == cross, "its layers are not those of the source")
    need(not claims.free_sites, "some projections are missing")
    need(info.trained_context > 0, "its context length is not positive")
    need(info.max_context is None or info.max_context > 0, "its context limit is not positive")
    return widths
