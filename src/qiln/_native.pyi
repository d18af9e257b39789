"""The native module. Arguments that do not fit raise ValueError or TypeError, and never crash."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]

GROUP: int  # outputs that are packed together; rows of logits are padded to this
PAGE: int  # positions in a KV page
MAX_POSITION: int
MAX_STEP_ROWS: int
MAX_THREADS: int
MAX_ROTATED_INPUTS: int

def instruction_sets() -> list[str]:
    """Those that this processor can run, the fastest first."""

def packed_size(format: str, outputs: int, inputs: int, /) -> int: ...
def pack(
    isa: str,
    plain: _Bytes,
    plain_format: str,
    outputs: int,
    inputs: int,
    column_scales: _Floats | None,
    format: str,
    out: _Bytes,
) -> bool:
    """Returns False if a weight is not finite, or too large for the format."""

def unpack(packed: _Bytes, format: str, out: _Floats, codebook: _Bytes | None = None) -> None: ...
def kv_page_bytes(format: str, heads: int, head_dim: int, rotary: int, /) -> int:
    """One layer's keys and values in one page."""

def multiply(
    isa: str,
    a: NDArray[np.uint8],
    a_format: str,
    b: NDArray[np.float32],
    out: NDArray[np.float32],
    squares: NDArray[np.float32],
) -> None: ...
def rotate(
    isa: str, x: NDArray[np.float32], column_scales: NDArray[np.float32], out: NDArray[np.float32]
) -> None: ...
def orthonormalize(rows: NDArray[np.float32]) -> None: ...
def usual_reading(isa: str, /) -> tuple[int, int]:
    """How many streams a thread reads side by side, and the bytes that it prefetches over all."""

def time_readings(
    isa: str,
    weights: NDArray[np.uint8],
    threads: int,
    part_bytes: int,
    ways: Sequence[tuple[int, int]],
    /,
) -> list[float]:
    """The seconds in which one row meets a part of the weights, for each way in turn."""

def add_proxy(
    program: Program,
    outputs: int,
    inputs: int,
    product: Callable[[NDArray[np.float32]], NDArray[np.float32]],
    rows: dict[int, NDArray[np.float32]],
) -> None: ...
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
def op_kinds() -> list[str]: ...

class RotatedPacker:
    def __init__(
        self, isa: str, gains: NDArray[np.float32], directions: NDArray[np.float32]
    ) -> None: ...
    def pack(
        self, plain: NDArray[np.uint8], plain_format: str, format: str, out: NDArray[np.uint8]
    ) -> bool: ...

class Program:
    def __init__(self, weights: _Bytes) -> None: ...
    def add(self, kind: str, fields: dict[str, Any], /) -> None:
        """Adds an op, "Matrix", "Buffer" or "Rotation". An unknown field is refused by name."""
    def low_half_bytes(self) -> int:
        """What a greedy step may leave unread of a split head."""
    def bytes_per_token(self) -> int:
        """The weights that decoding one token reads: no lookup tables, and top_k experts."""
    def kv_layers(self) -> list[tuple[int, int, int, int]]:
        """Heads, their size, and the window, which is MAX_POSITION if there is none."""
    def whole_inputs(self) -> bool: ...

class MappingGuard:
    """While it lives, reading past the end of this mapping gives zeros instead of SIGBUS."""

    def __init__(self, mapped: _Bytes) -> None: ...
    def tripped(self) -> bool: ...

class Model:
    def __init__(
        self,
        program: Program,
        result: int,
        isa: str,
        devices: Sequence[tuple[int, Sequence[int]]],  # threads, and the CPUs to pin them to
        crowded: bool,
        kv: str,
        pages: int,
        state_slots: int = 0,
    ) -> None: ...
    def step(
        self,
        chunks: Sequence[object],  # each a qiln.runner.Chunk
        adapters: Sequence[Adapter | None],  # by chunk
        outputs: Sequence[_Floats],  # the result, and then each side output
    ) -> list[int]:
        """For each chunk, the first position whose KV or state is not finite, or MAX_POSITION."""
    def memory(self, kind: str, index: int, /) -> _Bytes: ...
    def set_reading(self, streams: int, lookahead: int, /) -> None:
        """Before the first step."""
    def row_width(self) -> int: ...
    def state_width(self) -> int:
        """Of `Chunk.last_states`; 0 if the program gives none."""
    def set_shortlist(self, groups: NDArray[np.int32], /) -> None:
        """Later steps work out only these groups of the result. None of them means all."""
    def borrow_kv(self, lender: Model, layers: Sequence[int], /) -> None: ...
    def read_rows(self, matrix: int, rows: Sequence[int], out: _Floats) -> None:
        """Into the first columns of `out`."""
    def source_page_bytes(self) -> int: ...
    def output_widths(self) -> list[int]: ...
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
        loras: Sequence[tuple[int, int, float, str, _Bytes, _Bytes]],
        narrow: str | None,  # float16 or int8, to hold wider matrices in
        # site, size, the indices, format and bytes of its own rows, then four float32 vectors
        own: Sequence[tuple[object, ...]] = (),
        classifies: bool = False,
    ) -> None: ...
    def outputs(self) -> int: ...
