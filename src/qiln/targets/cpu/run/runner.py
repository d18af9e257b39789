"""The CPU runner: one native call per step."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.errors import AdapterError, CapacityError, EngineError, PackageError, RequestError
from qiln.info import DRAFT, GraphInfo, ModelInfo, Output
from qiln.options import ROTATED, Options
from qiln.progress import warn
from qiln.runner import (
    BASE_MODEL,
    Chunk,
    Floats,
    Limits,
    MemoryKind,
    SourceKv,
    StepResult,
    require_declared,
)
from qiln.store.artifacts import Package
from qiln.targets.cpu import machine
from qiln.targets.cpu.program import BakedLora
from qiln.targets.cpu.run import resources
from qiln.targets.cpu.run.loader import AddMatrix, StoredProgram, add_stored_matrix
from qiln.targets.cpu.run.reading import fastest_reading
from qiln.wording import first_line

if TYPE_CHECKING:
    from qiln.lora import Adapter


_Lora = tuple[int, int, float, str, NDArray[np.uint8], NDArray[np.uint8]]

# An adapter is held more finely than the weights beside it, but no more: its size costs speed.
# Beside the formats that are not listed, it is int8.
ADAPTER_FORMATS: dict[str | None, str | None] = {"exact": None, "int8": "float16", "q8": "float16"}
CACHE_LINE = 64
MXINT8_RANGE = 64  # a block's largest value has at least this many steps


class CpuRunner:
    def __init__(
        self,
        package: Package,
        graph: GraphInfo,
        options: Options,
        add_matrix: AddMatrix = add_stored_matrix,
        plan: resources.MemoryPlan | None = None,
    ) -> None:
        self._info, self.graph = package.info, graph
        self._narrow = ADAPTER_FORMATS.get(options.weights, "int8")
        self.instruction_set = machine.instruction_set()
        threads = resources.plan_threads(options)
        self.threads = sum(count for count, _ in threads)
        with _reading(package):
            stored = self._stored = StoredProgram(package, graph)
            ctx_len = options.ctx_len or _default_context(options, package.info, stored)
            built = stored.build(ctx_len, add_matrix)
        options = replace(options, ctx_len=ctx_len)
        assert options.kv and options.max_batch and options.prefill_chunk
        self._windows = [window for *_, window in built.kv_layers()]
        plan = plan or resources.plan_pages(options, package.info, graph, len(stored.weights))
        self._width = graph.width
        self._side_outputs = _row_outputs(graph)[1:]
        crowded, kv = resources.is_crowded(threads), options.kv
        with _reading(package), _refusing():
            self._model: _native.Model | None = _native.Model(
                built,
                stored.program.result,
                self.instruction_set,
                threads,
                crowded,
                kv,
                plan.pages,
                plan.state_slots,
            )
            _require_as_declared(self._model, graph, package.info.vocab_size)
            self._adapters: dict[int, _native.Adapter | None] = {BASE_MODEL: None}
            for loras in stored.program.adapters:
                baked = [_baked(stored, lora) for lora in loras]
                self._adapters[len(self._adapters)] = _native.Adapter(
                    self._model, baked, self._narrow
                )
        if len(threads) > 1:
            stored.drop_pages()
        elif graph.generates and not crowded and options.weights in ROTATED:
            self._model.set_reading(
                *fastest_reading(self.instruction_set, stored.weights, self.threads)
            )
        self.options, self.program = options, stored.program
        self.bytes_per_token = built.bytes_per_token()
        self.least_bytes_per_token = self.bytes_per_token - built.low_half_bytes()
        self._sites = {name: site for site, name in enumerate(stored.program.sites)}
        self._adapter_ids = itertools.count(len(self._adapters))
        self._other_widths: dict[int, int] = {}  # of the adapters with their own tokens or labels
        whole_inputs = built.whole_inputs()
        self.limits = Limits(
            vocab_size=package.info.vocab_size,
            ctx_len=ctx_len,
            max_chunks=options.max_batch,
            max_tokens=max(options.prefill_chunk, options.max_batch, whole_inputs * ctx_len),
            page_size=_native.PAGE,
            page_count=plan.pages,
            shares_pages=True,
            ragged=True,
            live_adapters=True,
            window=plan.window,
            window_page_count=plan.window_pages,
            state_slots=plan.state_slots,
            whole_inputs=whole_inputs,
            state_width=self._model.state_width(),
        )
        self._keys_unchecked = options.kv == "mxint8" and graph.name != DRAFT

    @property
    def model(self) -> _native.Model:
        if self._model is None:
            raise EngineError("the model is closed; load it again")
        return self._model

    def step(self, chunks: Sequence[Chunk]) -> StepResult:
        model, adapters, wanted = self.model, [], 0
        for chunk in chunks:
            if chunk.adapter not in self._adapters:
                raise AdapterError(f"no adapter has the id {chunk.adapter}")
            if not 0 <= chunk.wanted <= len(chunk.tokens) <= self.limits.ctx_len - chunk.start:
                raise RequestError(
                    f"{len(chunk.tokens)} tokens from position {chunk.start}, of which "
                    f"{chunk.wanted} are wanted, do not fit ctx_len={self.limits.ctx_len}"
                )
            if chunk.inputs:
                require_declared(chunk, self.graph)
            adapters.append(self._adapters[chunk.adapter])
            wanted += chunk.wanted
        if (padding_id := self._stored.program.padding_id) is not None:
            chunks = [_with_position_rows(chunk, padding_id) for chunk in chunks]
        sources = []
        if "memory" in self.graph.outputs:
            sources = [self._blank_source(len(chunk.tokens)) for chunk in chunks]
            chunks = [replace(x, source=each) for x, each in zip(chunks, sources, strict=True)]
        self._stored.was_touched()
        widths = [self._other_widths.get(chunk.adapter, self._width) for chunk in chunks]
        width = max([self._width, *widths])
        try:
            result = np.empty((wanted, width + -width % _native.GROUP), np.float32)
            sides = {name: np.empty((wanted, n), np.float32) for name, n in self._side_outputs}
            positions = model.step(chunks, adapters, [result, *sides.values()])
        except Exception:
            with _refusing(RequestError):  # entered only now, to keep it off the hot path
                raise
        if self._stored.was_touched():
            raise PackageError("the package was rewritten during a step; try again")
        if self._keys_unchecked and chunks[0].start == 0:
            self._check_keys(chunks[0])
        if self._other_widths:
            from qiln.targets.cpu.run.adapters import blank_missing_outputs

            blank_missing_outputs(result, zip((c.wanted for c in chunks), widths, strict=True))
        return StepResult(
            {self.graph.result: result[:, :width], **sides},
            [None if first == _native.MAX_POSITION else first for first in positions],
            sources,
        )

    def _blank_source(self, length: int) -> SourceKv:
        size = -(-length // _native.PAGE) * self.model.source_page_bytes()
        room = np.empty(size + CACHE_LINE, np.uint8)
        return SourceKv(length, room[-room.ctypes.data % CACHE_LINE :][:size])

    def _check_keys(self, chunk: Chunk) -> None:
        """Looks at the first keys, since one that is huge rounds the rest of its block away."""
        self._keys_unchecked = False
        for layer, window in enumerate(self._windows):
            pages = chunk.window_pages if window < _native.MAX_POSITION else ()
            sizes = np.abs(self.read_kv(layer, pages or chunk.pages, min(len(chunk.tokens), 8))[0])
            if (sizes.max((1, 2)) > MXINT8_RANGE * np.median(sizes, (1, 2))).any():
                warn(
                    f"{self._info.name} has keys with a few huge values, which mxint8 KV holds "
                    "poorly; use kv=q8, which is about as small, or float16"
                )
                return

    def memory(self, kind: MemoryKind, index: int) -> NDArray[np.uint8]:
        """A page's or state slot's own bytes, which are the same on every instruction set."""
        return self.model.memory(kind, index)

    def load_adapter(self, adapter: "Adapter") -> int:
        from qiln.targets.cpu.run.adapters import native_adapter  # most starts need none

        with _refusing(AdapterError):
            loaded = native_adapter(self.model, adapter, self._sites, self._narrow)
        adapter_id = next(self._adapter_ids)
        if loaded.outputs() != self._width:
            self._other_widths[adapter_id] = loaded.outputs()
        self._adapters[adapter_id] = loaded
        return adapter_id

    def unload_adapter(self, adapter_id: int) -> None:
        if adapter_id > len(self._info.adapters):
            self._adapters.pop(adapter_id, None)
            self._other_widths.pop(adapter_id, None)

    def read_kv(self, layer: int, pages: Sequence[int], length: int) -> tuple[Floats, Floats]:
        with _refusing(RequestError):
            shape = self.graph.kv[layer]
            keys, values = (np.empty((shape.heads, length, n), np.float32) for n in shape.widths)
            self.model.read_kv(layer, pages, keys, values)
        return keys, values

    def write_kv(self, layer: int, pages: Sequence[int], keys: Floats, values: Floats) -> None:
        with _refusing(RequestError):
            arrays = (np.ascontiguousarray(array, np.float32) for array in (keys, values))
            self.model.write_kv(layer, pages, *arrays)

    def close(self) -> None:
        self._model = None
        self._adapters = {}
        self._stored.close()


def _with_position_rows(chunk: Chunk, padding_id: int) -> Chunk:
    counted = np.not_equal(chunk.tokens, padding_id)[:, None]
    rows, weights = counted.cumsum(0) * counted + padding_id, np.ones(counted.shape, np.float32)
    return replace(chunk, inputs={**chunk.inputs, "table_rows": rows, "table_weights": weights})


def _row_outputs(graph: GraphInfo) -> list[tuple[Output, int]]:
    return [(name, width) for name, width in graph.outputs.items() if name != "memory"]


def _require_as_declared(model: _native.Model, graph: GraphInfo, vocab_size: int) -> None:
    if model.vocabulary() != (vocab_size if "input_ids" in graph.inputs else 0):
        raise ValueError("its vocabulary is not that of the manifest")
    widths = [width for _, width in _row_outputs(graph)]
    if (model.row_width(), model.output_widths()) != (graph.row_width, widths):
        raise ValueError("its rows or outputs are not those of the manifest")


def _default_context(options: Options, info: ModelInfo, stored: StoredProgram) -> int:
    switches = [each.long_beyond for each in stored.program.rotations if each.long]
    return resources.default_context(options, info, len(stored.weights), switches)


def _baked(stored: StoredProgram, lora: BakedLora) -> _Lora:
    return lora.site, lora.rank, lora.scale, lora.format, stored.span(lora.a), stored.span(lora.b)


@contextmanager
def _reading(package: Package) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, RecursionError) as error:
        reason = "a number is out of range" if isinstance(error, TypeError) else first_line(error)
        raise PackageError(
            f"the step program of {package.folder} is damaged ({reason}); "
            "remove the package and compile again"
        ) from error


@contextmanager
def _refusing(misfit: type[Exception] | None = None) -> Iterator[None]:
    """Gives the native module's errors Qiln's types."""
    try:
        yield
    except (ValueError, TypeError, IndexError) as error:
        if misfit is None:
            raise
        raise misfit(first_line(error)) from error
    except MemoryError as error:
        raise CapacityError(
            "the system refused more memory; lower kv_memory, ctx_len, max_batch or prefill_chunk"
        ) from error
    except RuntimeError as error:
        raise EngineError(first_line(error)) from error
