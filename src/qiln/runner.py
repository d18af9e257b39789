"""The one seam between the engine and a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from qiln.errors import RequestError
from qiln.info import GraphInfo, Input, Output
from qiln.record import Record

if TYPE_CHECKING:
    from qiln.lora import Adapter


Floats = NDArray[np.float32]

BASE_MODEL = 0  # the adapter id that means "none"


@dataclass(frozen=True, eq=False, repr=False)
class SourceKv:
    """An encoder's "memory" of one input, in its target's own form. It is never written again."""

    length: int
    data: NDArray[Any]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Chunk(Record):
    """One sequence's part of a step. Prefill, a piece of prefill and decode all look like this."""

    tokens: Sequence[int]  # at least one; zeros, for a graph that takes only rows
    start: int  # the position of tokens[0]; the KV of all earlier positions is in `pages`
    pages: Sequence[int]  # pages[i] holds positions from i * page_size; covers the new tokens too
    adapter: int = BASE_MODEL
    wanted: int = 1  # how many of the last tokens want a row of output: 0 to len(tokens)
    # Like `pages`, for the layers that have a window; empty means the same as `pages`. A page whose
    # positions all come before start - window + 1 is not read, and may be given as -1.
    window_pages: Sequence[int] = ()
    # Recurrent state: the slot that holds it as of `start` (not read when that is 0), and the slot
    # that gets it as of the chunk's end. If the two differ, the chunk can be run again.
    states: tuple[int, int] | None = None
    # Further inputs that the graph declares. One that is left out has its usual value.
    # No token may see beyond the chunk's end, nor less than the token before it.
    inputs: Mapping[Input, NDArray[Any]] = field(default_factory=dict)
    # So many first tokens are no guesses. The first of `states` gets the state as of their end.
    settled: int = 0
    # Receives the head's input for each of the last tokens, as many as it has rows. Only where the
    # runner has a `state_width`.
    last_states: Floats | None = None
    source: SourceKv | None = None  # what an encoder-decoder's decoder attends across to
    # If not 0, only so many greatest logits of a row need be exact. The others stay below them.
    top_k: int = 0
    aligned: bool = False  # if not, its rows of the output "alignment" may hold anything

    def part(self, first: int, stop: int) -> "Chunk":
        """The chunk of `tokens[first:stop]`, which wants the rows that this one wants of them."""
        return replace(
            self,
            tokens=self.tokens[first:stop],
            start=self.start + first,
            wanted=max(stop - max(first, len(self.tokens) - self.wanted), 0),
            inputs={name: values[first:stop] for name, values in self.inputs.items()},
        )


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StepResult(Record):
    # The wanted rows, in the order of the chunks. The caller owns them, and each row is contiguous.
    outputs: Mapping[Output, Floats]
    # For each chunk, the first position whose KV or state is not finite, as far as the runner sees.
    first_non_finite: Sequence[int | None]
    sources: Sequence[SourceKv] = ()  # an encoder's output "memory", for each chunk

    @property
    def logits(self) -> Floats:
        return self.outputs["logits"]


@dataclass(frozen=True, eq=False, repr=False)
class Limits(Record):
    vocab_size: int
    ctx_len: int  # positions 0 to ctx_len - 1 can be run
    max_chunks: int  # per step
    max_tokens: int  # per step, over all its chunks; at least max_chunks
    page_size: int  # ctx_len on a fixed-shape target, where a page is a cache slot
    page_count: int  # enough for one full sequence at least; memory is touched on first use
    shares_pages: bool = False  # sequences can read the same page, as the prefix cache needs
    ragged: bool = False  # a step costs only the rows that it has, as speculation needs
    live_adapters: bool = False  # `load_adapter` works; otherwise only exported adapters do
    window: int = 0  # the widest window of the layers that use `window_pages`; 0 if none does
    window_page_count: int = 0  # a pool of its own, numbered from 0
    state_slots: int = 0  # 0 without recurrent layers; memory is touched on first use
    whole_inputs: bool = False  # each chunk is a whole input, and needs no pages
    state_width: int = 0  # of `Chunk.last_states`, as a draft head needs; 0 if it gives none


MemoryKind = Literal["page", "window_page", "state"]


class Runner(Protocol):
    """Runs a package's graph. One thread at a time calls it, but `load_adapter` may overlap."""

    @property
    def limits(self) -> Limits: ...

    def step(self, chunks: Sequence[Chunk]) -> StepResult:
        """Writes the chunks' KV, and returns every output that the graph declares.

        Pages never need clearing, and a position can be run again: whatever lies beyond a chunk's
        last token is not read.
        """

    def memory(self, kind: MemoryKind, index: int) -> NDArray[np.uint8]:
        """A page's or state slot's own bytes, to read or write. Only if it `shares_pages`."""

    def load_adapter(self, adapter: "Adapter") -> int:
        """Returns a new id. Adapters in the export are always there, with ids 1, 2, ..."""

    def unload_adapter(self, adapter_id: int) -> None: ...

    def read_kv(self, layer: int, pages: Sequence[int], length: int) -> tuple[Floats, Floats]:
        """The keys and values of positions 0 to length - 1, each [heads, length, head_dim]."""

    def write_kv(self, layer: int, pages: Sequence[int], keys: Floats, values: Floats) -> None:
        """The inverse of `read_kv`."""

    def close(self) -> None: ...


class DraftHead(Protocol):
    """Runs the graph of a draft head, over the page numbers of the model that it serves."""

    graph: GraphInfo
    block: int  # so many neighbouring tokens are scored together, or not at all
    # In one-row steps of the model:
    layers_cost: float
    vocabulary_cost: float

    def step(self, chunks: Sequence[Chunk], blocks: NDArray[np.int32] | None = None) -> StepResult:
        """A chunk's "rows" are the states before its tokens. "hidden" gives the states after them.

        With `blocks`, which ascend from 0, the logits of all other blocks are unspecified.
        """


def require_declared(chunk: Chunk, graph: GraphInfo) -> None:
    for name in chunk.inputs:
        if name not in graph.inputs:
            raise RequestError(f"the graph {graph.name!r} has no input {name}")
