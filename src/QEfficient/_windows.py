"""Caches that are only as long as a layer's sliding window, as scripts hand them over.

A program's own cache has a row for each position of the context.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from qiln.errors import RequestError
from qiln.graph.interface import cache_names
from qiln.info import GraphInfo
from qiln.targets.fixed.session import Session, View
from qiln.targets.fixed.signature import PADDING, RETAINED, Array, Signature


def windows_of(graph: GraphInfo, context: int) -> dict[str, int]:
    """By the name of the cache, each window that is shorter than the context."""
    return {
        name: kv.window
        for layer, kv in enumerate(graph.kv)
        if kv.window and kv.window < context
        for name in cache_names(layer)
    }


def spans(inputs: Mapping[str, Array]) -> dict[int, range]:
    """The positions of each slot that a run writes to."""
    positions = np.atleast_2d(inputs.get("position_ids", [[]]))
    slots = np.ravel(inputs.get("batch_index", range(len(positions)))).tolist()
    rows = (row[row != PADDING] for row in positions)
    return {
        slot: range(int(row.min()), int(row.max()) + 1)
        for slot, row in zip(slots, rows, strict=False)
        if row.size
    }


def from_rings(
    inputs: Mapping[str, Array], signature: Signature, windows: Mapping[str, int]
) -> dict[str, Array]:
    """Lays out each cache that came as a ring, which has position p in row p % window."""
    given = dict(inputs)
    for name in windows.keys() & inputs.keys():
        dims, ring = signature.dims(name), inputs[name]
        if dims[2] == windows[name] or list(ring.shape) != _narrowed(dims, windows[name]):
            continue
        given[name], written = np.zeros(dims, np.float32), spans(inputs)
        for slot in range(len(ring)):
            if slot not in written:
                raise RequestError(
                    f"{name} is as long as its window, so it has no meaning without a position, "
                    f"and slot {slot} has none; hand over whole caches (retain_full_kv=True)"
                )
            held = _held(min(written[slot].start, dims[2]), windows[name])
            given[name][slot][:, held] = ring[slot][:, held % windows[name]]
    return given


class LastWindow(View):
    """A prefill whose windowed caches hold their last positions, oldest first."""

    def __init__(self, inner: Session, windows: Mapping[str, int]) -> None:
        full = inner.signature
        self._windows = {name + end: windows[name] for name in windows for end in ("", RETAINED)}
        self._ends: dict[int, int] = {}
        allowed = tuple(
            tuple(
                (size, _narrowed(dims, self._windows[b.name]) if b.name in self._windows else dims)
                for b, (size, dims) in zip(full.bindings, shapes, strict=True)
            )
            for shapes in full.allowed_shapes
        )
        bindings = tuple(replace(b, dims=tuple(allowed[0][b.index][1])) for b in full.bindings)
        narrow = replace(full, bindings=bindings, allowed_shapes=allowed, ctx_len=full.context)
        super().__init__(inner, narrow)

    def _run(
        self, specialisation: int, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> dict[str, Array]:
        given, written = dict(inputs), spans(inputs)
        starts = self._ends | {slot: span.start for slot, span in written.items()}
        for name in self._windows.keys() & inputs.keys():
            given[name] = np.zeros(self.inner.signature.dims(name), np.float32)
            for slot, start in starts.items():
                held = _held(start, self._windows[name])
                given[name][slot][:, held] = inputs[name][slot, :, : len(held)]
        results = self.inner.run(given, outputs)
        self._ends |= {slot: span.stop for slot, span in written.items()}
        for name in self._windows.keys() & results.keys():
            whole, results[name] = results[name], np.zeros(self.signature.dims(name), np.float32)
            for slot, end in self._ends.items():
                held = _held(end, self._windows[name])
                results[name][slot, :, : len(held)] = whole[slot][:, held]
        return results


def _held(end: int, window: int) -> Array:
    return np.arange(max(end - window, 0), end)


def _narrowed(dims: list[int], window: int) -> list[int]:
    return [*dims[:2], window, *dims[3:]]
