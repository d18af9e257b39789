"""The named-tensor session of the fixed-shape targets, over a runner that has no fixed shapes.

Padding is dropped rather than computed, so a hand-written loop runs as fast as the engine.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qiln.errors import CapacityError, RequestError
from qiln.graph.interface import cache_names
from qiln.info import GraphInfo, ModelInfo
from qiln.options import Options
from qiln.runner import BASE_MODEL, Chunk, Floats, Runner
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.signature import PADDING, RETAINED, Array, signature_for
from qiln.targets.speculative import target_signature


class RaggedSession(Session):
    """Cache slot n is a fixed run of the runner's pages. Closing it leaves the runner open.

    With `draft_lengths`, it is the program of a speculation target.
    """

    def __init__(
        self,
        runner: Runner,
        info: ModelInfo,
        options: Options,
        draft_lengths: Sequence[int] = (),
        graph: GraphInfo | None = None,
    ) -> None:
        graph = self._graph = graph or info.main
        self._tensors = info.output_tensors(graph)
        signature = signature_for(info, replace(graph, states=()), options)  # they stay inside
        super().__init__(target_signature(signature, draft_lengths) if draft_lengths else signature)
        self._runner, self._limits = runner, runner.limits
        self._layers = {name: n for n in range(len(graph.kv)) for name in cache_names(n)}
        self._slot_count = options.max_batch or 1
        self._pages_per_slot = -(-self._limits.ctx_len // self._limits.page_size)
        self._reached = [0] * self._slot_count  # the position that each slot's state stands at
        self._furthest = [0] * self._slot_count  # the end of all that was written since position 0
        self._windows = [layer.window for layer in graph.kv]
        # By slot and layer: keys and values for a ring, until a position says which of them count.
        self._pending: dict[int, dict[int, tuple[Floats, Floats]]] = defaultdict(dict)

    def _run(
        self, specialisation: int, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> dict[str, Array]:
        if self._slot_count * self._pages_per_slot > self._limits.page_count:
            raise CapacityError(
                f"the KV memory cannot hold {self._slot_count} full contexts of "
                f"{self._limits.ctx_len} tokens; compile with a smaller batch or ctx_len"
            )
        if 0 < self._limits.state_slots < self._slot_count:
            raise CapacityError(
                f"there is room for the recurrent state of {self._limits.state_slots} sequences, "
                f"not {self._slot_count}; compile with a smaller batch"
            )
        shape = self.signature.dims(self._tensors[self._graph.result], specialisation)
        chunks = self._chunks(inputs, every_token=shape[1] > 1)
        starts = {self._slot(chunk): chunk.start for _, _, chunk in chunks}
        for layer in {self._layers[name] for name in inputs if name in self._layers}:
            self._replace_caches(layer, inputs, starts)
        for slot, start in starts.items():
            self._fill_rings(slot, start)
            self._require_window(slot, start)
        scored = [self._runner.step(step) for step in self._steps([c for _, _, c in chunks])]
        for _, _, chunk in chunks:
            slot, end = self._slot(chunk), chunk.start + len(chunk.tokens)
            self._reached[slot] = end
            self._furthest[slot] = max(end, self._furthest[slot] if chunk.start else 0)
        results = {
            tensor: _placed([each.outputs[name] for each in scored], chunks, [*shape[:2], width])
            for name, width in self._graph.outputs.items()
            if (tensor := self._tensors[name]) in outputs
        }
        return results | self._caches(outputs)

    def forget_states(self) -> None:
        """Another user of the runner is about to overwrite them."""
        self._reached = [0] * self._slot_count
        self._pending.clear()

    def _states(self, slot: int, start: int) -> tuple[int, int] | None:
        if not self._limits.state_slots:
            return None
        if start not in (0, self._reached[slot]):
            raise RequestError(
                f"this model has recurrent state, which cannot skip or go back, nor move to "
                f"another session: slot {slot} can go on from position {self._reached[slot]} or "
                f"begin at 0, but not at {start}"
            )
        return slot, slot

    def _window_pages(self, slot: int) -> list[int]:
        """A ring over this slot's share of the pool that the windowed layers have."""
        limits = self._limits
        if not limits.window:
            return []
        share = min(limits.window_page_count // self._slot_count, self._pages_per_slot)
        span = limits.window + min(self.signature.dims("input_ids")[1], limits.max_tokens)
        if share < min(-(-(span - 2) // limits.page_size) + 1, self._pages_per_slot):
            raise CapacityError(
                f"the KV memory cannot hold {self._slot_count} windows of {limits.window} tokens; "
                "compile with a smaller batch"
            )
        return [slot * share + page % share for page in range(self._pages_per_slot)]

    def _require_window(self, slot: int, start: int) -> None:
        limits, kept = self._limits, len(set(self._window_pages(slot)))
        oldest = (-(-self._furthest[slot] // limits.page_size) - kept) * limits.page_size
        if kept and start and max(start - limits.window + 1, 0) < oldest:
            raise RequestError(
                f"slot {slot} has moved its sliding window past position {start}; begin again at 0"
            )

    def _layer_pages(self, layer: int, slot: int) -> Sequence[int]:
        ring, whole = self._window_pages(slot), self._pages(slot)
        return ring if ring and self._windows[layer] else whole

    def _slot(self, chunk: Chunk) -> int:
        return chunk.pages[0] // self._pages_per_slot

    def _release(self) -> None:
        pass

    def _pages(self, slot: int) -> range:
        return range(slot * self._pages_per_slot, (slot + 1) * self._pages_per_slot)

    def _chunks(
        self, inputs: Mapping[str, Array], every_token: bool
    ) -> list[tuple[int, list[int], Chunk]]:
        """For each row that is not all padding: its number, its output columns, and its chunk."""
        ids = inputs["input_ids"] if "input_ids" in inputs else 0 * inputs["attention_mask"]
        tokens, merge = ids.tolist(), self._graph.merge
        if "attention_mask" in inputs:
            mask = inputs["attention_mask"]
            positions = (mask.cumsum(1) * mask + PADDING).tolist()
        else:
            positions = inputs["position_ids"].tolist()
        slots = _column(inputs, "batch_index") or range(len(tokens))
        adapters = _column(inputs, "lora_ids") or [BASE_MODEL] * len(tokens)
        chunks = []
        for row, places in enumerate(positions):
            columns = [column for column, place in enumerate(places) if place != PADDING]
            if not columns:
                continue
            start = places[columns[0]]
            if any(places[column] != start + n for n, column in enumerate(columns)):
                raise RequestError(
                    f"row {row} of position_ids must count up by one, with -1 for padding"
                )
            chunk = Chunk(
                [tokens[row][column] for column in columns],
                start,
                self._pages(slots[row]),
                adapters[row],
                len(columns) // merge if every_token else 1,
                window_pages=self._window_pages(slots[row]),
                states=self._states(slots[row], start),
                inputs={x: inputs[x][row, columns] for x in self._graph.inputs if x != "input_ids"},
            )
            chunks.append((row, [column // merge for column in columns[::merge]], chunk))
        if len({slots[row] for row, _, _ in chunks}) < len(chunks):
            raise RequestError("two rows share a batch_index; give an idle row position -1")
        return chunks

    def _steps(self, chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        """Packs the chunks into as few steps as the runner's token budget allows."""
        step: list[Chunk] = []
        room = self._limits.max_tokens
        for chunk in chunks:
            while len(chunk.tokens) > room:
                if room:
                    step.append(chunk.part(0, room))
                    chunk = chunk.part(room, len(chunk.tokens))
                yield step
                step, room = [], self._limits.max_tokens
            step.append(chunk)
            room -= len(chunk.tokens)
        if step:
            yield step

    def _read_layer(self, layer: int) -> dict[str, Floats]:
        slots = [
            self._pending[slot].get(layer)
            or self._runner.read_kv(layer, self._layer_pages(layer, slot), self._limits.ctx_len)
            for slot in range(self._slot_count)
        ]
        return {
            name: np.stack([kv[n] for kv in slots]) for n, name in enumerate(cache_names(layer))
        }

    def _replace_caches(
        self, layer: int, inputs: Mapping[str, Array], running: Collection[int]
    ) -> None:
        names = cache_names(layer)
        if not all(name in inputs for name in names):
            inputs = {**self._read_layer(layer), **inputs}
        for slot in range(self._slot_count):
            pages = self._layer_pages(layer, slot)
            keys, values = (inputs[name][slot] for name in names)
            if len(set(pages)) == len(pages):
                self._runner.write_kv(layer, pages, keys, values)
            elif slot in running:
                self._pending[slot][layer] = keys, values
            else:
                self._pending[slot][layer] = keys.copy(), values.copy()

    def _fill_rings(self, slot: int, start: int) -> None:
        """A ring keeps what was written last, which must be the positions just before `start`."""
        for layer, caches in self._pending.pop(slot, {}).items():
            pages, self._furthest[slot] = self._layer_pages(layer, slot), start
            self._runner.write_kv(layer, pages, *(cache[:, :start] for cache in caches))

    def _caches(self, outputs: Collection[str]) -> dict[str, Array]:
        wanted = [name.removesuffix(RETAINED) for name in outputs if name.endswith(RETAINED)]
        caches: dict[str, Floats] = {}
        for layer in {self._layers[name] for name in wanted}:
            caches.update(self._read_layer(layer))
        return {name + RETAINED: caches[name] for name in wanted}


def _column(inputs: Mapping[str, Array], name: str) -> list[int] | None:
    return inputs[name][:, 0].tolist() if name in inputs else None


def _placed(
    scored: list[Floats], chunks: Sequence[tuple[int, list[int], Chunk]], shape: list[int]
) -> Floats:
    """Lays the logits out as the graph would. Padding scores zero."""
    if len(scored) == 1 and len(scored[0]) == shape[0] * shape[1]:
        return scored[0].reshape(shape)
    logits = np.zeros(shape, np.float32)
    rows = (row for step in scored for row in step)
    for row, columns, _ in chunks:
        for column in columns if shape[1] > 1 else [0]:
            logits[row, column] = next(rows)
    return logits
