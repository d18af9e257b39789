"""Runs a few hundred tokens through the float model, to see what each matrix is given.

The native step runs as usual, but over proxies that hand every product back to this module, which
reads the lazy weights a slab at a time. So no second copy of the model is made.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qiln import _native
from qiln.graph import ops
from qiln.info import GraphInfo
from qiln.options import Options
from qiln.progress import track
from qiln.runner import Chunk, Floats
from qiln.store.artifacts import Package
from qiln.targets.cpu import program
from qiln.targets.cpu.compile import balance
from qiln.targets.cpu.compile.balance import Balance, Multiplier
from qiln.targets.cpu.compile.compiler import compile_model
from qiln.targets.cpu.machine import allowed_threads
from qiln.targets.cpu.run.runner import CpuRunner
from qiln.tensor import Tensor

PRIOR_ROWS = 16  # an input that few tokens reach is told of this many more, of the expected size


def calibrate(
    model: ops.BlockModel, passages: list[list[int]], folder: Path, compensate: bool
) -> dict[str, Balance]:
    """By the name of each projection's weight. `folder` has room for some temporary files.

    The passages go to the main graph. The others are balanced by their weights alone.
    """
    graph, *others = model.graphs()
    with ThreadPoolExecutor(allowed_threads()) as workers, TemporaryDirectory(dir=folder) as name:
        balances: dict[str, Balance] = {}
        for other in others:
            balances |= _Observer(other, workers, compensate).finish()
        observer = _Observer(graph, workers, compensate)
        proxies = _Proxies(passages, observer.multiply)
        compile_model(model, "norms", Path(name), lambda *_: proxies)
        longest = max(map(len, passages))
        options = Options(
            weights="exact",
            kv="float32",
            ctx_len=longest,
            max_batch=len(passages),
            prefill_chunk=len(passages) * longest,
            threads=1,
        )
        package = Package(Path(name), "", graph.info, options, {})
        with (
            contextlib.closing(CpuRunner(package, graph.declared, options, proxies.add)) as runner,
            contextlib.suppress(_SeenAllError),
        ):
            runner.step(list(_chunks(runner, graph.declared, passages)))
        return balances | observer.finish()


def _chunks(runner: CpuRunner, graph: GraphInfo, passages: list[list[int]]) -> Iterator[Chunk]:
    limits = runner.limits
    each = -(-limits.ctx_len // limits.page_size)
    for index, tokens in enumerate(passages):
        pages = [] if limits.whole_inputs else list(range(index * each, (index + 1) * each))
        states = (index, index) if limits.state_slots else None
        wanted = len(tokens) if graph.generates else 1
        yield Chunk(tokens, 0, pages, wanted=wanted, states=states)


class _SeenAllError(Exception):
    """Ends the step before the head's product, the largest, which nothing would read."""


class _Proxies:
    """Takes the place of `Matrices` in the compiler."""

    def __init__(
        self, passages: list[list[int]], multiply: Callable[[Tensor, Floats], Floats]
    ) -> None:
        self._tokens = sorted({token for tokens in passages for token in tokens})
        self._multiply = multiply
        self._uses: list[tuple[Tensor, str]] = []

    def pack(self, tensor: Tensor, role: str) -> program.Fields:
        self._uses.append((tensor, role))
        return {"proxy": len(self._uses) - 1}

    def add(self, built: _native.Program, fields: program.Fields) -> None:
        tensor, role = self._uses[fields["proxy"]]
        wanted = {"embedding": self._tokens, "positions": range(tensor.shape[0])}.get(role, ())
        read = tensor.row_reader() if wanted else None
        rows = {i: read(slice(i, i + 1))[0].astype(np.float32) for i in wanted if read}
        outputs, inputs = tensor.shape
        _native.add_proxy(built, outputs, inputs, partial(self._multiply, tensor), rows)


@dataclass
class _Input:
    """What is known of the values that some matrices read. They share one Balance."""

    readers: list[Tensor]
    makers: tuple[Tensor, ...] = ()  # of an expert's inner values: the matrices that make them
    routed: bool = False  # its readers are experts, which each get some of the rows
    rows: int = 0
    squares: Floats = field(default_factory=lambda: np.zeros(1, np.float32))
    weight_squares: dict[str, Floats] = field(default_factory=dict)
    result: Balance | None = None


class _Observer:
    def __init__(self, graph: ops.BlockGraph, workers: Executor, compensate: bool) -> None:
        self._workers, self._compensate = workers, compensate
        self._inputs = list(_inputs_of(graph))
        self._input_of = {t.name: each for each in reversed(self._inputs) for t in each.readers}
        last = [op for op in graph.ops if isinstance(op, ops.Linear | ops.Experts)][-1]
        is_head = isinstance(last, ops.Linear) and last.role == "head"
        self._head = last.projection.weight.name if isinstance(last, ops.Linear) and is_head else ""
        dense = [each for each in self._inputs if not each.routed]
        self._progress = iter(track(dense, "calibrating", len(dense)))
        next(self._progress, None)

    def multiply(self, tensor: Tensor, x: Floats) -> Floats:
        is_head = tensor.name == self._head
        product, squares = Multiplier(x[:0] if is_head else x).times_tensor(tensor, self._workers)
        seen = self._input_of.get(tensor.name)
        if seen and seen.result is None:
            seen.weight_squares[tensor.name] = squares
            complete = not seen.routed and len(seen.weight_squares) == len(seen.readers)
            if seen.routed or complete:
                seen.rows, seen.squares = (
                    seen.rows + len(x),
                    seen.squares + balance.column_squares(x),
                )
            if complete:
                gains = self._gains(seen)
                # A head's rows may also be looked up, where no error is cancelled.
                directions = self._compensate and not is_head
                seen.result = Balance(
                    gains, balance.main_directions(x, gains) if directions else None
                )
                next(self._progress, None)
        if is_head:
            raise _SeenAllError
        return np.ascontiguousarray(product.T)

    def finish(self) -> dict[str, Balance]:
        for each in self._input_of.values():
            each.result = each.result or Balance(self._gains(each))
        return {name: each.result for name, each in self._input_of.items() if each.result}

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
        elif isinstance(op, ops.Experts):
            pairs = [tuple(p.weight for p in (each.gate, each.up) if p) for each in op.experts]
            yield _Input([tensor for pair in pairs for tensor in pair], routed=True)
            for expert, pair in zip(op.experts, pairs, strict=True):
                yield _Input([expert.down.weight], pair, routed=True)
    yield from (_Input(list(readers.values())) for readers in dense.values())
