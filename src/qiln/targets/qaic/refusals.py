"""What the card's graph cannot hold. Everything else is lowered through the op's own ONNX body."""

from collections.abc import Iterable

import onnx_ir as ir

from qiln.errors import UnsupportedError
from qiln.graph import ops

# An op belongs here once its body is known to hold in float16, with no state but the KV cache.
LOWERED = {
    "Activate", "AddPositions", "AddResidual", "Adjust", "Attention", "Embed", "Experts", "Gate",
    "Linear", "Multiply", "Norm", "Rope", "Scale", "SelectRows",
    "AddTokenTypes", "Pool", "SideOutput", "TakeRows", "Tanh", "UnitLength",
    "AddTableRows", "JoinColumns", "MergeRows", "CrossAttention", "GiveKv", "Unfold",
    "Convolutions", "RelativeAttention", "LatentAttention", "LinearByHead",
}  # fmt: skip
# Shapes are static, and float16 is too coarse for angles.
_BEYOND_THE_CARD = {"If", "Loop", "Scan", "NonZero", "Compress", "Unique", "Cos", "Sin"}


def require_lowerable(graph: ops.BlockGraph) -> None:
    graph.require_ops(LOWERED, "qaic")


def require_static(graph: ops.BlockGraph, nodes: Iterable[ir.Node]) -> None:
    """Catches a field that has brought into a known op's body something that the card lacks."""
    for node in nodes:
        if node.op_type in _BEYOND_THE_CARD:
            raise UnsupportedError(
                f"{graph.info.name} needs ONNX's {node.op_type} (at {node.name}), which the qaic "
                "target lacks; choose another target"
            )
