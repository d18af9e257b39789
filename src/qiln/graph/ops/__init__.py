"""The block ops: what an export says. Every target is written against these."""

# ruff: noqa: F401
from qiln.graph.ops.attention import Alibi, Attention
from qiln.graph.ops.base import BlockGraph, Op
from qiln.graph.ops.encoder import AddTokenTypes, Pool, Tanh, UnitLength
from qiln.graph.ops.experts import Clamp, Expert, Experts
from qiln.graph.ops.linear import Embed, Linear, LoraBank, Projection
from qiln.graph.ops.recurrent import Convolve, DeltaRule, Mamba2
from qiln.graph.ops.rope import Rope, Rotation
from qiln.graph.ops.rowwise import (
    Activate,
    AddPositions,
    AddResidual,
    Adjust,
    Gate,
    Multiply,
    Norm,
    Scale,
    ScaleByPosition,
    SelectRows,
)
