"""Runs a few hundred tokens and a picture through the float model, to see each matrix's input."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace

import numpy as np

from qiln.graph import ops
from qiln.info import DRAFT
from qiln.progress import track
from qiln.runner import Floats
from qiln.targets.cpu.compile import balance
from qiln.targets.cpu.compile.balance import Balance, Multiplier
from qiln.targets.cpu.compile.convolutions import calibrated_matrices
from qiln.targets.cpu.compile.samples import Samples
from qiln.targets.cpu.compile.trial import FloatModel, TileRows, chunk_of
from qiln.tensor import Tensor

PRIOR_ROWS = 16  # an input that few tokens reach is told of this many more, of the expected size


def calibrate(
    model: ops.BlockModel, floats: FloatModel, samples: Samples, workers: Executor, compensate: bool
) -> dict[str, Balance]:
    """By the name of each projection's weight.

    The main graph sees only text, so that it is packed alike with a tower and without. A graph
    that the samples do not reach is balanced by its weights alone.
    """
    main, *others = model.graphs()
    balances: dict[str, Balance] = {}
    seen: TileRows = {}
    for graph in others:
        if graph.declared.name == DRAFT:  # it ends in the main graph's head
            balances |= uncalibrated(replace(graph, ops=graph.ops[:-1]), workers)
            continue
        observer = _Observer(graph, workers, compensate=True)
        if samples.tiles and graph.declared.name == samples.tiles[0].graph:
            seen = floats.trial(observer.multiply).see(samples.tiles)
        balances |= observer.finish()
    observer = _Observer(main, workers, compensate)
    every_row = main.declared.generates or model.info.speech
    chunks = [
        chunk_of(prompt, seen, len(prompt.tokens) - main.declared.skip if every_row else 1)
        for prompt in samples.texts
    ]
    with contextlib.suppress(_SeenAllError):
        floats.trial(observer.multiply).step(main.declared, chunks)
    return balances | observer.finish()


def uncalibrated(graph: ops.BlockGraph, workers: Executor) -> dict[str, Balance]:
    """By its weights alone. That will do for a draft head, whose errors change no result."""
    return _Observer(graph, workers, compensate=False).finish()


class _SeenAllError(Exception):
    """Ends the step before the head's product, the largest, which nothing would read."""


@dataclass(eq=False)
class _Input:
    """What is known of the values that some matrices read. They share one Balance."""

    readers: list[Tensor]
    makers: tuple[Tensor, ...] = ()  # of an expert's inner values: the matrices that make them
    routed: bool = False  # its readers are experts, which each get some of the rows
    rows: int = 0
    squares: Floats = field(default_factory=lambda: np.zeros(1, np.float32))
    weight_squares: dict[str, Floats] = field(default_factory=dict)
    gains: Floats | None = None
    directions: Future[balance.Directions | None] | None = None


class _Observer:
    def __init__(self, graph: ops.BlockGraph, workers: Executor, compensate: bool) -> None:
        self._workers, self._compensate = workers, compensate
        self._inputs = list(_inputs_of(graph))
        self._input_of = {t.name: each for each in reversed(self._inputs) for t in each.readers}
        last = [op for op in graph.ops if isinstance(op, ops.Linear | ops.Experts)][-1]
        is_head = isinstance(last, ops.Linear) and last.role == "head"
        self._stops_at_head = graph.declared.name == graph.info.main.name
        self._head = last.projection.weight.name if isinstance(last, ops.Linear) and is_head else ""
        dense = [each for each in self._inputs if not each.routed]
        self._progress = iter(track(dense, "calibrating", len(dense)))
        next(self._progress, None)

    def multiply(self, tensor: Tensor, x: Floats) -> Floats:
        is_head = tensor.name == self._head
        stops = is_head and self._stops_at_head
        product, squares = Multiplier(x[:0] if stops else x).times_tensor(tensor, self._workers)
        seen = self._input_of.get(tensor.name)
        if seen and seen.gains is None:
            seen.weight_squares[tensor.name] = squares
            complete = not seen.routed and len(seen.weight_squares) == len(seen.readers)
            if seen.routed or complete:
                seen.rows, seen.squares = (
                    seen.rows + len(x),
                    seen.squares + balance.column_squares(x),
                )
            if complete:
                seen.gains = self._gains(seen)
                # A head's rows may also be looked up, where no error is cancelled.
                if self._compensate and not is_head:  # the step goes on meanwhile
                    seen.directions = self._workers.submit(balance.main_directions, x, seen.gains)
                next(self._progress, None)
        if stops:
            raise _SeenAllError
        return product

    def finish(self) -> dict[str, Balance]:
        balances = {each: self._balance(each) for each in dict.fromkeys(self._input_of.values())}
        return {name: balances[each] for name, each in self._input_of.items()}

    def _balance(self, seen: _Input) -> Balance:
        gains = self._gains(seen) if seen.gains is None else seen.gains
        return Balance(gains, seen.directions.result() if seen.directions else None)

    def _gains(self, seen: _Input) -> Floats:
        width = seen.readers[0].shape[1]
        nothing = Multiplier(np.empty((0, width), np.float32))
        weights = np.zeros(width, np.float64)
        for tensor in seen.readers:
            known = seen.weight_squares.get(tensor.name)
            weights += nothing.times_tensor(tensor, self._workers)[1] if known is None else known
        squares = np.broadcast_to(seen.squares, width).astype(np.float64)
        if seen.makers or seen.rows < 4 * PRIOR_ROWS:
            expected = np.ones(width)
            for maker in seen.makers:  # a long row makes a loud output
                expected *= balance.column_squares(maker.as_float32().T)
            expected = np.maximum(expected, 1e-12 * balance.typical(expected))
            squares += (
                expected * balance.typical(squares / expected) * PRIOR_ROWS / max(seen.rows, 1)
            )
        return balance.balancing_gains(squares, weights)


def _inputs_of(graph: ops.BlockGraph) -> Iterator[_Input]:
    dense: dict[str, dict[str, Tensor]] = {}
    for op in graph.ops:
        if isinstance(op, ops.Linear) and op.role != "router":
            dense.setdefault(op.x, {})[op.projection.weight.name] = op.projection.weight
        elif isinstance(op, ops.Convolutions):  # which are balanced for their first tile
            yield from (_Input([weight]) for weight in calibrated_matrices(op))
        elif isinstance(op, ops.LinearByHead):
            dense |= {x.weight.name: {x.weight.name: x.weight} for x in op.projections}
        elif isinstance(op, ops.RelativeAttention):
            # Weights that the layer's own projections share are balanced for those.
            shared = {name for readers in dense.values() for name in readers}
            own = [x.weight for x in (op.keys, op.queries) if x and x.weight.name not in shared]
            dense |= {weight.name: {weight.name: weight} for weight in own}
        elif isinstance(op, ops.Experts):
            pairs = [tuple(p.weight for p in (each.gate, each.up) if p) for each in op.experts]
            yield _Input([tensor for pair in pairs for tensor in pair], routed=True)
            for expert, pair in zip(op.experts, pairs, strict=True):
                yield _Input([expert.down.weight], pair, routed=True)
    yield from (_Input(list(readers.values())) for readers in dense.values())
