"""The step program, as a package stores it. docs/cpu-package.md describes the format.

Ops name buffers, matrices, rotations and adapter sites by number.
"""

from typing import Literal, NamedTuple

WEIGHTS_FILE = "weights.bin"
PROGRAM_FILE = "program.json"

FloatFormat = Literal["float32", "float16", "bfloat16"]
Format = Literal["float32", "float16", "bfloat16", "int8", "mxfp6", "int4"]
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]

# These are named tuples because defining as many dataclasses would slow every start.


class Span(NamedTuple):
    """Bytes of the weights file: float32, unless its owner says otherwise."""

    offset: int
    size: int


class Matrix(NamedTuple):
    offset: int
    format: Format
    outputs: int
    inputs: int
    column_scales: Span | None  # undo a scaling of the stored columns
    terms: int  # bytes per activation


class Rotation(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float


class Rotations(NamedTuple):
    usual: Rotation
    long: Rotation | None  # when ctx_len > long_beyond
    long_beyond: int


class Projection(NamedTuple):
    matrix: int
    site: int
    bias: Span | None


class Branch(NamedTuple):
    """first(x), or kind(first(x)), or kind(first(x)) * second(x)."""

    out: int
    first: Projection
    kind: Activation | None
    second: Projection | None


class Expert(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class Embed(NamedTuple):
    out: int
    matrix: int
    site: int
    scale: float


class AddPositions(NamedTuple):
    out: int
    x: int
    matrix: int
    offset: int


class Norm(NamedTuple):
    out: int
    x: int
    gain: Span
    bias: Span | None
    eps: float
    centered: bool


class Rope(NamedTuple):
    out: int
    x: int
    rotation: int
    head_dim: int
    interleaved: bool


class Activate(NamedTuple):
    out: int
    x: int
    kind: Activation
    factor: int | None


class AddResidual(NamedTuple):
    out: int
    x: int
    branch: int
    scale: float


class Adjust(NamedTuple):
    out: int
    x: int
    scale: float
    bounds: tuple[float, float] | None
    soft_cap: float | None


class Project(NamedTuple):
    x: int
    branches: tuple[Branch, ...]


class Attention(NamedTuple):
    out: int
    q: int
    k: int
    v: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    soft_cap: float | None
    alibi_slopes: tuple[float, ...]
    alibi_gain: float
    alibi_bfloat16: bool


class Experts(NamedTuple):
    out: int
    x: int
    scores: int
    experts: tuple[Expert, ...]
    top_k: int
    kind: Activation
    renormalize: bool


class SelectRows(NamedTuple):
    """From here on, only the rows that want logits go on, in these buffers."""

    buffers: tuple[int, ...]


Op = (
    Embed
    | AddPositions
    | Norm
    | Rope
    | Activate
    | AddResidual
    | Adjust
    | Project
    | Attention
    | Experts
    | SelectRows
)


class BakedLora(NamedTuple):
    site: int
    rank: int
    scale: float
    format: FloatFormat
    a: Span
    b: Span


class Program(NamedTuple):
    matrices: tuple[Matrix, ...]
    buffers: tuple[int, ...]  # their widths
    rotations: tuple[Rotations, ...]
    sites: tuple[str, ...]
    ops: tuple[Op, ...]
    logits: int
    adapters: tuple[tuple[BakedLora, ...], ...]  # those that came with the export
