"""The block ops: what an export says, as plain data. Every target is written against these.

An op reads named values and defines one new one, `out`. A value is float32, with one row per
token. Token ids, positions, cache slots and adapter ids are implicit inputs where an op needs them.
"""

from dataclasses import dataclass
from typing import Literal

from qiln.info import ModelInfo
from qiln.tensor import Tensor

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]


@dataclass(frozen=True)
class LoraBank:
    """The exported adapters of one site, padded with zeros to one rank. Row 0 is all zero."""

    a: Tensor  # [adapters + 1, rank, inputs]
    b: Tensor  # [adapters + 1, outputs, rank]
    scales: tuple[float, ...]  # adapters + 1


@dataclass(frozen=True)
class Projection:
    """x @ weight.T + bias, plus the row's adapter."""

    site: str
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    lora: LoraBank | None = None


@dataclass(frozen=True)
class Embed:
    """(table[token] + the row's adapter) * scale."""

    out: str
    site: str
    table: Tensor  # [vocab, width]
    scale: float = 1.0
    lora: LoraBank | None = None


@dataclass(frozen=True)
class AddPositions:
    """x + table[position + offset]."""

    out: str
    x: str
    table: Tensor
    offset: int = 0


@dataclass(frozen=True)
class Norm:
    """Normalises each run of `size` columns, then applies (weight + weight_offset) and bias."""

    out: str
    x: str
    kind: Literal["rms", "layer"]
    size: int  # the whole width, or one head
    eps: float
    weight: Tensor | None  # [size]
    bias: Tensor | None = None
    weight_offset: float = 0.0


@dataclass(frozen=True)
class Linear:
    out: str
    x: str
    projection: Projection
    # "head" gives the logits; "router" chooses experts. Both are sensitive to rounding.
    role: Literal["body", "head", "router"] = "body"


@dataclass(frozen=True)
class Rotation:
    """Angles are position * frequency; cos and sin are multiplied by `scale`."""

    frequencies: tuple[float, ...]  # one per pair of rotated columns
    scale: float = 1.0


@dataclass(frozen=True)
class Rope:
    """Rotates the first 2 * len(frequencies) columns of each head."""

    out: str
    x: str
    head_dim: int
    rotation: Rotation
    interleaved: bool = False  # pairs are (0, 1), (2, 3), ...; else (i, i + len(frequencies))
    long_rotation: Rotation | None = None  # used instead when ctx_len > long_beyond
    long_beyond: int = 0

    def rotation_for(self, ctx_len: int) -> Rotation:
        if self.long_rotation is not None and ctx_len > self.long_beyond:
            return self.long_rotation
        return self.rotation


@dataclass(frozen=True)
class Alibi:
    """Adds gain * slope * (key position - query position) to a head's scores."""

    slopes: tuple[float, ...]
    gain: float = 1.0
    # Adds gain * bf16(bf16(slope) * bf16(key position)) instead, as some models were trained.
    bfloat16: bool = False


@dataclass(frozen=True)
class Attention:
    """Writes k and v to the layer's cache, then attends causally. Scores: scale, cap, ALiBi."""

    out: str
    q: str
    k: str
    v: str
    layer: int
    heads: int  # head h reads KV head h // (heads // kv_heads)
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    soft_cap: float | None = None
    alibi: Alibi | None = None


@dataclass(frozen=True)
class Activate:
    """kind(x), times `factor` in a gated MLP."""

    out: str
    x: str
    kind: ActivationKind
    factor: str | None = None


@dataclass(frozen=True)
class Expert:
    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Experts:
    """Sums down(kind(gate(x)) * up(x)) over the top_k experts, weighted by softmax(scores)."""

    out: str
    x: str
    scores: str
    experts: tuple[Expert, ...]
    top_k: int
    kind: ActivationKind
    renormalize: bool  # the chosen weights are scaled to sum to 1


@dataclass(frozen=True)
class AddResidual:
    """x + branch * scale."""

    out: str
    x: str
    branch: str
    scale: float = 1.0


@dataclass(frozen=True)
class Adjust:
    """x * scale; then clamped to [low, high]; then cap * tanh(x / cap)."""

    out: str
    x: str
    scale: float = 1.0
    bounds: tuple[float, float] | None = None
    soft_cap: float | None = None


@dataclass(frozen=True)
class SelectRows:
    """Keeps the rows that want logits. It comes once, after the last layer."""

    out: str
    x: str


Op = (
    Embed
    | AddPositions
    | Norm
    | Linear
    | Rope
    | Attention
    | Activate
    | Experts
    | AddResidual
    | Adjust
    | SelectRows
)


@dataclass(frozen=True)
class BlockGraph:
    info: ModelInfo
    ops: tuple[Op, ...]  # in running order; the last one's `out` is the logits


VALUE_FIELDS = ("x", "q", "k", "v", "factor", "scores", "branch")  # those that name a value


def inputs_of(op: Op) -> tuple[str, ...]:
    """The names of the values that an op reads."""
    names = (getattr(op, key, None) for key in VALUE_FIELDS)
    return tuple(name for name in names if name is not None)
