"""Pads the engine's ragged steps to a session's prefill and decode shapes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from qiln.errors import AdapterError, RequestError, UnsupportedError
from qiln.graph.interface import cache_names, cross_names, state_name
from qiln.info import GraphInfo, ModelInfo, Output
from qiln.lora import Adapter
from qiln.runner import Chunk, Floats, Limits, MemoryKind, SourceKv, StepResult, require_declared
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.signature import PADDING, RETAINED, Array

Outputs = Mapping[Output, Floats]

_POSITIONS = "position_ids", "rotary_positions", "visible_until"  # all usually the token's own
_PREFILL, _DECODE = 0, -1  # specialisations
_NO_CACHE = "a cacheless graph has no KV to read or write; export with kv_cache=True"


class SessionRunner(ABC):
    """A runner whose pages are a session's cache slots."""

    def __init__(
        self,
        session: Session,
        info: ModelInfo,
        graph: GraphInfo,
        ctx_len: int,
        slots: int,
        max_tokens: int,
    ) -> None:
        self.session, self._graph = session, graph
        self.limits = Limits(
            vocab_size=info.vocab_size,
            ctx_len=ctx_len,
            max_chunks=slots,
            max_tokens=max(max_tokens, slots),
            page_size=ctx_len,
            page_count=slots,
        )
        self._tensors = info.output_tensors(graph)
        self._has_adapters = "lora_ids" in session.signature.inputs

    def step(self, chunks: Sequence[Chunk]) -> StepResult:
        self._check(chunks)
        wanted = sum(chunk.wanted for chunk in chunks)
        outputs = {
            name: np.empty((wanted, width), np.float32)
            for name, width in self._graph.outputs.items()
        }
        self._fill(chunks, outputs)
        return StepResult(outputs, [None] * len(chunks))

    @abstractmethod
    def _fill(self, chunks: Sequence[Chunk], outputs: Outputs) -> None: ...

    def _call(self, inputs: Mapping[str, Array]) -> dict[Output, Array]:
        results = self.session.run(inputs, list(self._tensors.values()))
        return {name: results[tensor] for name, tensor in self._tensors.items()}

    def _blank_inputs(self, specialisation: int = 0) -> dict[str, Array]:
        """Every row is padding, which sees nothing."""
        signature = self.session.signature
        return {
            name: np.full(
                signature.dims(name, specialisation),
                PADDING if name in _POSITIONS else 0,
                signature.binding(name).dtype,
            )
            for name in signature.feeds
        }

    @staticmethod
    def _put(inputs: Mapping[str, Array], row: int, column: int, chunk: Chunk) -> None:
        """Lays a chunk into one row of a run's inputs, from that column on."""
        count = len(chunk.tokens)
        given: dict[str, Any] = {
            "input_ids": chunk.tokens,
            "attention_mask": np.ones(count),
            "lora_ids": [chunk.adapter],
            "source_length": [chunk.source.length if chunk.source else 0],
            **dict.fromkeys(_POSITIONS, np.arange(count) + chunk.start),
        }
        for name, values in (*given.items(), *chunk.inputs.items()):
            if name in inputs:
                first = 0 if name in ("lora_ids", "pool_from", "source_length") else column
                # Transposed, so that one position of a token serves all its axes.
                inputs[name][row, first : first + len(values)].T[:] = np.transpose(values)

    def _put_source(self, tensors: Mapping[str, Array], row: int, source: SourceKv) -> None:
        """Its data are the encoder's rows of "memory"."""
        first = 0
        for layer, shape in enumerate(self._graph.cross):
            for name in cross_names(layer, self._graph.form):
                part = source.data[:, first : first + shape.heads * shape.head_dim]
                tensors[name][row, :, : source.length] = np.stack(np.hsplit(part, shape.heads))
                tensors[name][row, :, source.length :] = 0
                first += part.shape[1]

    def _check_source(self, source: SourceKv | None) -> None:
        layers = self._graph.cross
        if not layers and source is None:
            return
        width = sum(2 * shape.heads * shape.head_dim for shape in layers)
        if source is None or source.data.shape != (source.length, width):
            raise RequestError("a chunk lacks a source that fits the model")
        if source.length > self.session.signature.dims(cross_names(0, self._graph.form)[0])[2]:
            raise RequestError(f"a source of {source.length} tokens is too long for this package")

    def _check(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self._check_source(chunk.source)
            count, end = len(chunk.tokens), chunk.start + len(chunk.tokens)
            if not count or not 0 <= chunk.wanted <= count:
                raise RequestError(f"a chunk of {count} tokens cannot give {chunk.wanted} rows")
            require_declared(chunk, self._graph)
            if chunk.start < 0 or end > self.limits.ctx_len:
                raise RequestError(
                    f"positions {chunk.start} to {end - 1} lie outside "
                    f"the context of {self.limits.ctx_len}"
                )
            if chunk.adapter and not self._has_adapters:
                raise AdapterError(f"adapter id {chunk.adapter} is not in this package")
        if len({self._slot(chunk.pages) for chunk in chunks}) < len(chunks):
            raise RequestError("two chunks of one step share a cache slot")

    def _slot(self, pages: Sequence[int]) -> int:
        if not len(pages) or not 0 <= pages[0] < self.limits.page_count:
            raise RequestError(f"a cache slot is one page, 0 to {self.limits.page_count - 1}")
        return pages[0]

    def memory(self, kind: MemoryKind, index: int) -> NDArray[np.uint8]:
        raise UnsupportedError("this target's cache slots cannot be shared; use the cpu target")

    def read_kv(self, layer: int, pages: Sequence[int], length: int) -> tuple[Floats, Floats]:
        raise UnsupportedError(_NO_CACHE)

    def write_kv(self, layer: int, pages: Sequence[int], keys: Floats, values: Floats) -> None:
        raise UnsupportedError(_NO_CACHE)

    def load_adapter(self, adapter: Adapter) -> int:
        raise UnsupportedError(
            "this target cannot load an adapter while it runs; pass it in adapters={name: path}"
        )

    def unload_adapter(self, adapter_id: int) -> None:
        raise UnsupportedError("this target's adapters are part of its graph; compile without it")

    def close(self) -> None:
        self.session.close()


class _Piece(NamedTuple):
    """One row of one run."""

    chunk: Chunk
    output_row: int | None  # where its last token's outputs go, if they are wanted


class FixedRunner(SessionRunner):
    """Runs a graph with a KV cache, with or without `batch_index`."""

    def __init__(self, session: Session, info: ModelInfo, graph: GraphInfo) -> None:
        signature = session.signature
        slots, ctx_len = signature.dims(signature.states[0])[0], signature.context
        self._prefill_rows, self._prefill_length = signature.dims("input_ids")
        self._indexed = "batch_index" in signature.inputs
        # Rows that prefill in step cost the same whether idle or not, so take whole prompts.
        in_step = self._prefill_rows > 1
        budget = slots * ctx_len if in_step else self._prefill_length
        super().__init__(session, info, graph, ctx_len, slots, budget)
        # A hidden position still counts 0 times its value, which is NaN after an overflow.
        self._overflowed: set[int] = set()
        # A recurrent state belongs to its slot, and is good for one position: this one.
        self._recurrent = state_name(0) in signature.states
        self._state_positions: dict[int, int] = {}
        # A session takes a retained tensor only whole, so every slot's source is kept here too.
        names = (
            name for layer in range(len(graph.cross)) for name in cross_names(layer, graph.form)
        )
        self._cross = {x: np.zeros(signature.dims(x), signature.binding(x).dtype) for x in names}
        self._sources: WeakValueDictionary[int, SourceKv] = WeakValueDictionary()  # by slot
        self._unsent: Mapping[str, Array] = {}

    def _check(self, chunks: Sequence[Chunk]) -> None:
        super()._check(chunks)
        for chunk in chunks if self._recurrent else ():
            if chunk.start not in (0, self._state_positions.get(chunk.pages[0])):
                raise RequestError(
                    f"this slot's recurrent state is not that of position {chunk.start}, and a "
                    "fixed-shape target cannot take a state back; start again from position 0"
                )

    def _fill(self, chunks: Sequence[Chunk], outputs: Outputs) -> None:
        plans, first_row = [], 0
        for chunk in chunks:
            if chunk.start == 0 and chunk.pages[0] in self._overflowed:
                self.session.clear_slot(chunk.pages[0])
                self._overflowed.remove(chunk.pages[0])
                self._unsent = self._cross
            if chunk.source and chunk.source is not self._sources.get(chunk.pages[0]):
                self._put_source(self._cross, chunk.pages[0], chunk.source)
                self._sources[chunk.pages[0]], self._unsent = chunk.source, self._cross
            self._state_positions.pop(chunk.pages[0], None)  # unknown, if the step fails
            plans.append(list(self._cut(chunk, first_row)))
            first_row += chunk.wanted
        # Within a chunk the long pieces come first, so this keeps every sequence in order.
        long = [[piece for piece in plan if len(piece.chunk.tokens) > 1] for plan in plans]
        single = [plan[len(pieces) :] for plan, pieces in zip(plans, long, strict=True)]
        for pieces in _rounds(long):
            for group in [[piece] for piece in pieces] if self._indexed else [pieces]:
                self._run(group, _PREFILL, outputs)
        for pieces in _rounds(single):
            self._run(pieces, _DECODE, outputs)
        self._state_positions |= {each.pages[0]: each.start + len(each.tokens) for each in chunks}

    def _cut(self, chunk: Chunk, first_row: int) -> Iterator[_Piece]:
        count, length = len(chunk.tokens), self._prefill_length
        unwanted = count - chunk.wanted
        # A run gives one row of logits, so every further wanted token runs alone.
        bulk = min(count, unwanted + 1)
        if chunk.start + bulk == self.limits.ctx_len and bulk % length:
            bulk -= 1  # padding is written to the cache's last row, which this token needs
        stops = [*_prefill_stops(chunk, bulk, length), *range(max(bulk, 1), count + 1)]
        for first, stop in zip([0, *stops], stops, strict=False):
            piece = chunk.part(first, stop)
            if not _may_end(chunk, stop):
                raise RequestError(
                    f"a two-way span must run in one piece, of at most prefill_chunk={length} "
                    "tokens, of which only the last gives logits; compile with a larger chunk"
                )
            yield _Piece(piece, first_row + stop - 1 - unwanted if stop > unwanted else None)

    def _run(self, pieces: Sequence[_Piece], specialisation: int, outputs: Outputs) -> None:
        # In a full batch, row n works on slot n: no idle row can then touch a live row's slot.
        rows = self.session.signature.dims("input_ids", specialisation)[0]
        whole = rows == self.limits.page_count
        slots = np.arange(rows) if whole else np.array([pieces[0].chunk.pages[0]])
        inputs = self._idle_inputs(slots, specialisation)
        places = [piece.chunk.pages[0] if whole else 0 for piece in pieces]
        for row, piece in zip(places, pieces, strict=True):
            self._put(inputs, row, 0, piece.chunk)
        results = self._call({**inputs, **self._unsent})
        self._unsent = {}
        for row, piece in zip(places, pieces, strict=True):
            if not np.isfinite(results["logits"][row].flat[0]):
                self._overflowed.add(piece.chunk.pages[0])
            for name, output in outputs.items() if piece.output_row is not None else ():
                output[piece.output_row] = results[name][row].reshape(-1)

    def _idle_inputs(self, slots: Array, specialisation: int) -> dict[str, Array]:
        inputs = self._blank_inputs(specialisation)
        if self._indexed:
            inputs["batch_index"][:, 0] = slots
        return inputs

    def read_kv(self, layer: int, pages: Sequence[int], length: int) -> tuple[Floats, Floats]:
        slot = self._slot(pages)
        if length >= self.limits.ctx_len:
            raise RequestError(
                f"padding overwrites a slot's last position, so at most {self.limits.ctx_len - 1} "
                "can be read"
            )
        keys, values = (cache[slot, :, :length] for cache in self._exchange(layer, {}).values())
        return keys.astype(np.float32), values.astype(np.float32)

    def write_kv(self, layer: int, pages: Sequence[int], keys: Floats, values: Floats) -> None:
        slot, caches = self._slot(pages), self._exchange(layer, {})
        for cache, rows in zip(caches.values(), (keys, values), strict=True):
            cache[slot, :, : rows.shape[1]] = rows
        self._exchange(layer, caches)

    def _exchange(self, layer: int, caches: dict[str, Array]) -> dict[str, Array]:
        """Moves a layer's caches in and out, by a run of nothing but padding."""
        names = cache_names(layer)
        if self.session.signature.binding(names[0]).dtype.kind != "f":
            raise UnsupportedError("the card's mxint8 KV cannot be read; compile with kv='float16'")
        inputs = self._idle_inputs(np.arange(self.limits.page_count), _DECODE)
        result = self.session.run({**inputs, **caches}, [name + RETAINED for name in names])
        return {name: result[name + RETAINED] for name in names}


def _may_end(chunk: Chunk, stop: int) -> bool:
    """Whether the tokens before `stop` see none after it."""
    seen = chunk.inputs.get("visible_until")
    return seen is None or bool(seen[stop - 1] < chunk.start + stop)


def _prefill_stops(chunk: Chunk, count: int, length: int) -> Iterator[int]:
    """Where to cut the first `count` tokens into runs: before a two-way span, rather than in it."""
    first = 0
    while count - first > length:
        ends = range(first + length, first, -1)
        first = next((stop for stop in ends if _may_end(chunk, stop)), ends[0])
        yield first


def _rounds(plans: Sequence[Sequence[_Piece]]) -> Iterator[list[_Piece]]:
    """Every plan's first piece, then every plan's second, and so on."""
    for pieces in zip_longest(*plans):
        yield [piece for piece in pieces if piece is not None]
