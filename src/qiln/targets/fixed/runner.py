"""Pads the engine's ragged steps to a session's prefill and decode shapes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from qiln.errors import AdapterError, RequestError, UnsupportedError
from qiln.lora import Adapter
from qiln.runner import Chunk, Floats, Limits
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.signature import PADDING, RETAINED, Array, cache_names, state_name


class SessionRunner(ABC):
    """A runner whose pages are a session's cache slots."""

    def __init__(self, session: Session, ctx_len: int, slots: int, max_tokens: int) -> None:
        self.session = session
        self.limits = Limits(
            vocab_size=session.signature.dims(session.signature.result)[-1],
            ctx_len=ctx_len,
            max_chunks=slots,
            max_tokens=max(max_tokens, slots),
            page_size=ctx_len,
            page_count=slots,
        )
        self._has_adapters = "lora_ids" in session.signature.inputs

    def step(self, chunks: Sequence[Chunk]) -> Floats:
        self._check(chunks)
        wanted = sum(chunk.logits for chunk in chunks)
        logits = np.empty((wanted, self.limits.vocab_size), np.float32)
        self._fill(chunks, logits)
        return logits

    @abstractmethod
    def _fill(self, chunks: Sequence[Chunk], logits: Floats) -> None: ...

    def _check(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            count, end = len(chunk.tokens), chunk.start + len(chunk.tokens)
            if not count or not 0 <= chunk.logits <= count:
                raise RequestError(f"a chunk of {count} tokens cannot give {chunk.logits} logits")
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
    first: int  # the span of chunk.tokens
    stop: int
    logits_row: int | None  # where its last token's logits go, if they are wanted


class FixedRunner(SessionRunner):
    """Runs a graph with a KV cache, with or without `batch_index`."""

    def __init__(self, session: Session) -> None:
        signature = session.signature
        slots, ctx_len = signature.dims(signature.states[0])[0], signature.context
        self._prefill_rows, self._prefill_length = signature.dims("input_ids")
        self._indexed = "batch_index" in signature.inputs
        # Rows that prefill in step cost the same whether idle or not, so take whole prompts.
        in_step = self._prefill_rows > 1
        budget = slots * ctx_len if in_step else self._prefill_length
        super().__init__(session, ctx_len, slots, budget)
        # A hidden position still counts 0 times its value, which is NaN after an overflow.
        self._overflowed: set[int] = set()
        # A recurrent state belongs to its slot, and is good for one position: this one.
        self._recurrent = state_name(0) in signature.states
        self._state_positions: dict[int, int] = {}

    def _check(self, chunks: Sequence[Chunk]) -> None:
        super()._check(chunks)
        for chunk in chunks if self._recurrent else ():
            if chunk.start not in (0, self._state_positions.get(chunk.pages[0])):
                raise RequestError(
                    f"this slot's recurrent state is not that of position {chunk.start}, and a "
                    "fixed-shape target cannot take a state back; start again from position 0"
                )

    def _fill(self, chunks: Sequence[Chunk], logits: Floats) -> None:
        plans, first_row = [], 0
        for chunk in chunks:
            if chunk.start == 0 and chunk.pages[0] in self._overflowed:
                self.session.clear_slot(chunk.pages[0])
                self._overflowed.remove(chunk.pages[0])
            self._state_positions.pop(chunk.pages[0], None)  # unknown, if the step fails
            plans.append(list(self._cut(chunk, first_row)))
            first_row += chunk.logits
        # Within a chunk the long pieces come first, so this keeps every sequence in order.
        long = [[piece for piece in plan if piece.stop - piece.first > 1] for plan in plans]
        single = [plan[len(pieces) :] for plan, pieces in zip(plans, long, strict=True)]
        for pieces in _rounds(long):
            for group in [[piece] for piece in pieces] if self._indexed else [pieces]:
                self._run(group, self._prefill_rows, self._prefill_length, logits)
        for pieces in _rounds(single):
            self._run(pieces, self.limits.page_count, 1, logits)
        self._state_positions |= {each.pages[0]: each.start + len(each.tokens) for each in chunks}

    def _cut(self, chunk: Chunk, first_row: int) -> Iterator[_Piece]:
        count, length = len(chunk.tokens), self._prefill_length
        unwanted = count - chunk.logits
        # A run gives one row of logits, so every further wanted token runs alone.
        bulk = min(count, unwanted + 1)
        if chunk.start + bulk == self.limits.ctx_len and bulk % length:
            bulk -= 1  # padding is written to the cache's last row, which this token needs
        stops = [*range(length, bulk, length), *range(max(bulk, 1), count + 1)]
        for first, stop in zip([0, *stops], stops, strict=False):
            row = first_row + stop - 1 - unwanted if stop > unwanted else None
            yield _Piece(chunk, first, stop, row)

    def _run(self, pieces: Sequence[_Piece], rows: int, length: int, logits: Floats) -> None:
        # In a full batch, row n works on slot n: no idle row can then touch a live row's slot.
        whole = rows == self.limits.page_count
        slots = np.arange(rows) if whole else np.array([pieces[0].chunk.pages[0]])
        inputs = self._idle_inputs(slots, length)
        places = [piece.chunk.pages[0] if whole else 0 for piece in pieces]
        for row, (chunk, first, stop, _) in zip(places, pieces, strict=True):
            inputs["input_ids"][row, : stop - first] = chunk.tokens[first:stop]
            inputs["position_ids"][row, : stop - first] = np.arange(first, stop) + chunk.start
            if chunk.adapter:
                inputs["lora_ids"][row] = chunk.adapter
        result = self.session.run(inputs)["logits"]
        for row, piece in zip(places, pieces, strict=True):
            if not np.isfinite(result[row].flat[0]):
                self._overflowed.add(piece.chunk.pages[0])
            if piece.logits_row is not None:
                logits[piece.logits_row] = result[row].reshape(-1)

    def _idle_inputs(self, slots: Array, length: int) -> dict[str, Array]:
        rows = len(slots)
        inputs = {
            "input_ids": np.zeros((rows, length), np.int64),
            "position_ids": np.full((rows, length), PADDING, np.int64),
        }
        if self._indexed:
            inputs["batch_index"] = slots.reshape(rows, 1)
        if self._has_adapters:
            inputs["lora_ids"] = np.zeros((rows, 1), np.int64)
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
        inputs = self._idle_inputs(np.arange(self.limits.page_count), 1)
        result = self.session.run({**inputs, **caches}, [name + RETAINED for name in names])
        return {name: result[name + RETAINED] for name in names}


def _rounds(plans: Sequence[Sequence[_Piece]]) -> Iterator[list[_Piece]]:
    """Every plan's first piece, then every plan's second, and so on."""
    for pieces in zip_longest(*plans):
        yield [piece for piece in pieces if piece is not None]
