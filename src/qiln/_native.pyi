"""The native module. Arguments that do not fit raise ValueError or TypeError, and never crash."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]

GROUP: int  # outputs that are packed together; rows of logits are padded to this
PAGE: int  # positions in a KV page
MAX_POSITION: int
MAX_STEP_ROWS: int
MAX_THREADS: int

class Format(Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    int8 = ...
    mxfp6 = ...
    int4 = ...

class KvFormat(Enum):
    float32 = ...
    float16 = ...
    mxint8 = ...

class Activation(Enum):
    silu = ...
    gelu = ...
    gelu_tanh = ...
    quick_gelu = ...
    relu = ...
    relu2 = ...

def instruction_sets() -> list[str]:
    """Those that this processor can run, the fastest first."""

def packed_size(format: Format, outputs: int, inputs: int, /) -> int: ...
def pack(
    isa: str,
    plain: _Bytes,
    plain_format: Format,
    outputs: int,
    inputs: int,
    column_scales: _Floats | None,
    format: Format,
    out: _Bytes,
) -> bool:
    """Returns False if a weight is not finite, or too large for the format."""

def unpack(packed: _Bytes, format: Format, out: _Floats) -> None: ...
def kv_head_bytes(format: KvFormat, head_dim: int, /) -> int:
    """One head's keys and values in one page."""

def time_reads(memory: _Bytes, threads: int, rounds: int, /) -> list[float]:
    """The seconds that each plain read of the memory takes."""

def sample(
    logits: _Floats, temperature: float, top_k: int, top_p: float, min_p: float, seed: int
) -> int:
    """Draws a token from one contiguous row, as a pure function of its arguments.

    temperature > 0; then top_k (0: off), top_p (1: off) and min_p (0: off), in transformers' order.
    `seed` is any 64-bit unsigned number, fresh for each draw. -inf bans a token. Raises ValueError
    if a logit is NaN or +inf, or all are -inf.
    """

def log_sum_exp(logits: _Floats) -> float: ...

class Projection:
    def __init__(self, matrix: int, site: int, bias: _Floats | None) -> None: ...

class Branch:
    def __init__(
        self, out: int, first: Projection, kind: Activation | None, second: Projection | None
    ) -> None: ...

class Expert:
    def __init__(self, hidden: Branch, down: Branch, /) -> None: ...

class Program:
    """Matrices, buffers and rotations are numbered in the order in which they are added."""

    def __init__(self, weights: _Bytes) -> None: ...
    def add_matrix(
        self,
        offset: int,
        format: Format,
        outputs: int,
        inputs: int,
        column_scales: _Floats | None,
        terms: int,
    ) -> None: ...
    def add_buffer(self, width: int, /) -> None: ...
    def add_rotation(self, frequencies: Sequence[float], scale: float, /) -> None: ...
    def embed(self, out: int, matrix: int, site: int, scale: float, /) -> None: ...
    def add_positions(self, out: int, x: int, matrix: int, offset: int, /) -> None: ...
    def norm(
        self, out: int, x: int, gain: _Floats, bias: _Floats | None, eps: float, centered: bool
    ) -> None: ...
    def rope(
        self, out: int, x: int, rotation: int, head_dim: int, interleaved: bool, /
    ) -> None: ...
    def activate(self, out: int, x: int, kind: Activation, factor: int | None) -> None: ...
    def add_residual(self, out: int, x: int, branch: int, scale: float, /) -> None: ...
    def adjust(
        self, out: int, x: int, scale: float, low: float, high: float, cap: float, /
    ) -> None: ...
    def project(self, x: int, branches: Sequence[Branch], /) -> None: ...
    def attention(
        self,
        out: int,
        q: int,
        k: int,
        v: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        window: int,
        soft_cap: float,
        slopes: Sequence[float],
        alibi_gain: float,
        alibi_bfloat16: bool,
        /,
    ) -> None: ...
    def experts(
        self,
        out: int,
        x: int,
        scores: int,
        experts: Sequence[Expert],
        top_k: int,
        renormalize: bool,
        /,
    ) -> None: ...
    def select_rows(self, buffers: Sequence[int], /) -> None: ...

class Model:
    def __init__(
        self,
        program: Program,
        logits: int,
        isa: str,
        devices: Sequence[tuple[int, Sequence[int]]],  # threads, and the CPUs to pin them to
        crowded: bool,
        kv: KvFormat,
        pages: int,
        /,
    ) -> None: ...
    def step(
        self,
        # tokens, start, pages, adapter, logits wanted
        chunks: Sequence[tuple[Sequence[int], int, Sequence[int], Adapter | None, int]],
        logits: _Floats,
    ) -> None: ...
    def read_kv(self, layer: int, pages: Sequence[int], keys: _Floats, values: _Floats) -> None: ...
    def write_kv(
        self, layer: int, pages: Sequence[int], keys: _Floats, values: _Floats, /
    ) -> None: ...
    def device_bytes(self) -> list[int]: ...
    def vocabulary(self) -> int: ...
    def start_profile(self) -> None: ...
    def stop_profile(self) -> dict[str, float] | None: ...

class Adapter:
    def __init__(
        self,
        model: Model,
        # site, rank, scale, the format of both matrices, a, b
        loras: Sequence[tuple[int, int, float, Format, _Bytes, _Bytes]],
        narrow: Format | None,  # float16 or int8, to hold wider matrices in
    ) -> None: ...
