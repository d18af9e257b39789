"""The one seam between the engine and a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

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


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    ctx_len: int  # positions 0 to ctx_len - 1 can be run
    max_chunks: int  # per step
    max_tokens: int  # per step, over all its chunks; at least max_chunks
    page_size: int  # ctx_len on a fixed-shape target, where a page is a cache slot
    page_count: int  # enough for one full sequence at least; memory is touched on first use
    # True: pages can be shared, many logits of one chunk are cheap, and adapters load live.
    # False: fixed shapes, so no prefix cache, no speculation, and only the exported adapters.
    ragged: bool


class Runner(Protocol):
    """Runs a package. One thread at a time calls it, but `load_adapter` may overlap a step."""

    @property
    def limits(self) -> Limits: ...

    def step(self, chunks: Sequence[Chunk]) -> Floats:
        """Writes the chunks' KV and returns [wanted, vocab] logits, in the order of the chunks.

        The caller owns the result; each of its rows is contiguous. Pages never need clearing,
        and a position can be run again: whatever lies beyond a chunk's last token is not read.
        """

    def load_adapter(self, adapter: Adapter) -> int:
        """Returns a new id. Adapters in the export are always there, with ids 1, 2, ..."""

    def unload_adapter(self, adapter_id: int) -> None: ...

    def read_kv(self, layer: int, pages: Sequence[int], length: int) -> tuple[Floats, Floats]:
        """The keys and values of positions 0 to length - 1, each [heads, length, head_dim]."""

    def write_kv(self, layer: int, pages: Sequence[int], keys: Floats, values: Floats) -> None:
        """The inverse of `read_kv`."""

    def close(self) -> None: ...
