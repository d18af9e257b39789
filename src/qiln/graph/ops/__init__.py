"""The block ops: what an export says. Every target is written against these."""

# ruff: noqa: F401
from qiln.graph.ops.attention import Attention
from qiln.graph.ops.base import BlockGraph, BlockModel, Op
from qiln.graph.ops.convolutions import Convolution, Convolutions
from qiln.graph.ops.cross import CrossAttention, GiveKv, Unfold
from qiln.graph.ops.edges import JoinColumns, SideOutput, TakeRows
from qiln.graph.ops.encoder import AddTokenTypes, Pool, Tanh, UnitLength
from qiln.graph.ops.experts import Clamp, Expert, Experts
from qiln.graph.ops.indexer import ChooseGroups
from qiln.graph.ops.latent import LatentAttention, LinearByHead
from qiln.graph.ops.linear import Embed, Linear, Projection
from qiln.graph.ops.ngrams import EmbedNgrams, Shard, TokenNumber
from qiln.graph.ops.patches import AddTableRows, MergeRows
from qiln.graph.ops.recurrent import Convolve, DeltaRule, Mamba2
from qiln.graph.ops.relative_attention import RelativeAttention
from qiln.graph.ops.rope import Rope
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
from qiln.graph.ops.streams import Agreement, MeanOfStreams, Repeat
from qiln.graph.settings import Alibi, LoraBank, Rotation, Rotations
