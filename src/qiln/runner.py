"""The one seam between the engine and a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from qiln.lora import Adapter

Floats = NDArray[np.float32]

BASE_MODEL = 0  # the adapter id that means "none"


@dataclass(frozen=True, slots=True)
class Chunk:
    """One sequence's part of a step. Prefill, a piece of prefill and decode all look like this."""

    tokens: Sequence[int]  # at least one
    start: int  # the position of tokens[0]; the KV of all earlier positions is in `pages`
    pages: Sequence[int]  # pages[i] holds positions from i * page_size; covers the new tokens too
    adapter: int = BASE_MODEL
    logits: int = 1  # how many of the last tokens want logits: 0 to len(tokens)
    # Like `pages`, for the layers that have a window; empty means the same as `pages`. A page whose
    # positions all come before start - window + 1 is not read, and may be given as -1.
    window_pages: Sequence[int] = ()
    # Recurrent state: the slot that holds it as of `start` (not read when that is 0), and the slot
    # that gets it as of the chunk's end. If the two differ, the chunk can be run again.
    states: tuple[int, int] | None = None
    second_segment: int | None = None  # of a pair of texts: the position where token type 1 begins
    pool_from: int = 0  # earlier positions are left out of a mean or a maximum


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    ctx_len: int  # positions 0 to ctx_len - 1 can be run
    max_chunks: int  # per step
    max_tokens: int  # per step, over all its chunks; at least max_chunks
    page_size: int  # ctx_len on a fixed-shape target, where a page is a cache slot
    page_count: int  # enough for one full sequence at least; memory is touched on first use
    shares_pages: bool = False  # sequences can read the same page, as the prefix cache needs
    cheap_rows: bool = False  # a step costs only the rows that it has, as speculation needs
    live_adapters: bool = False  # `load_adapter` works; otherwise only exported adapters do
    window: int = 0  # the widest window of the layers that use `window_pages`; 0 if none does
    window_page_count: int = 0  # a pool of its own, numbered from 0
    state_slots: int = 0  # 0 without recurrent layers; memory is touched on first use
    pooled_width: int = 0  # if not 0, a step gives vectors this wide instead of logits
    whole_inputs: bool = False  # each chunk is a whole text, needs no pages, and gives one row


MemoryKind = Literal["page", "window_page", "state"]


class Runner(Protocol):
    """Runs a package. One thread at a time calls it, but `load_adapter` may overlap a step."""

    @property
    def limits(self) -> Limits: ...

    def step(self, chunks: Sequence[Chunk]) -> Floats:
        """Writes the chunks' KV and returns [wanted, vocab] logits, in the order of the chunks.

        The caller owns the result; each of its rows is contiguous. Pages never need clearing,
        and a position can be run again: whatever lies beyond a chunk's last token is not read.

        A runner whose KV can overflow also sets `spoilt`: for each chunk, the first position whose
        KV or state is not finite, or None. One that shares pages offers their bytes as `memory`.
        """

    def load_adapter(self, adapter: Adapter) -> int:
        """Returns a new id. Adapters in the export are always there, with ids 1, 2, ..."""

    def unload_adapter(self, adapter_id: int) -> None: ...

    def read_kv(self, layer: int, pages: Sequence[int], length: int) -> tuple[Floats, Floats]:
        """The keys and values of positions 0 to length - 1, each [heads, length, head_dim]."""

    def write_kv(self, layer: int, pages: Sequence[int], keys: Floats, values: Floats) -> None:
        """The inverse of `read_kv`."""

    def close(self) -> None: ...
