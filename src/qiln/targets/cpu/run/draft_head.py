"""Runs a draft head beside the model that it serves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.errors import OptionError
from qiln.info import DRAFT, KvShape
from qiln.runner import Chunk, StepResult
from qiln.store.artifacts import Package
from qiln.targets.cpu.run.resources import MemoryPlan
from qiln.targets.cpu.run.runner import CpuRunner

_ALL_BLOCKS = np.empty(0, np.int32)


class CpuDraftHead:
    """A `DraftHead`. Its `package` is the model's own, or that of a separate head."""

    block = _native.GROUP

    def __init__(self, served: CpuRunner, package: Package) -> None:
        self.graph = graph = package.info.graph(DRAFT)
        self._served, self._name = served, package.info.name
        self._width = graph.outputs["hidden"]
        self._embed = next(op for op in served.program.ops if op["is"] == "Embed")
        embedded = served.program.buffers[self._embed["out"]]
        if not self._width == served.limits.state_width == embedded:
            self._refuse(f"it reads states of {self._width} values, not {embedded}")
        if graph.width != served.limits.vocab_size:
            self._refuse(f"it has {graph.width} tokens, not {served.limits.vocab_size}")
        lent = [self._last_layer_like(shape) for shape in graph.kv if graph.borrows_kv]
        plan = MemoryPlan(1 if lent else served.limits.page_count, 0, 0, 0)
        self._runner = CpuRunner(package, graph, served.options, plan=plan)
        if lent:
            self._runner.model.borrow_kv(served.model, lent)
        scores = self._runner.program.matrices[-1]
        read = _native.packed_size(scores["format"], scores["outputs"], scores["inputs"])
        self.vocabulary_cost = read / served.bytes_per_token
        self.layers_cost = (self._runner.bytes_per_token - read) / served.bytes_per_token

    def step(self, chunks: Sequence[Chunk], blocks: NDArray[np.int32] | None = None) -> StepResult:
        self._runner.model.set_shortlist(_ALL_BLOCKS if blocks is None else blocks)
        return self._runner.step([self._with_embeddings(chunk) for chunk in chunks])

    def close(self) -> None:
        self._runner.close()

    def _with_embeddings(self, chunk: Chunk) -> Chunk:
        width, count = self._width, len(chunk.tokens)
        rows = np.empty((count, 2 * width), np.float32)
        known = [min(token, self.graph.width - 1) for token in chunk.tokens]  # an adapter has more
        self._served.model.read_rows(self._embed["matrix"], known, rows)
        rows[:, :width] *= self._embed.get("scale", 1)
        rows[:, width:] = chunk.inputs["rows"]
        return replace(chunk, tokens=[0] * count, inputs={**chunk.inputs, "rows": rows})

    def _last_layer_like(self, shape: KvShape) -> int:
        layers = [index for index, each in enumerate(self._served.graph.kv) if each == shape]
        if not layers:
            reach = f"a window of {shape.window}" if shape.window else "no window"
            self._refuse(
                f"it reads a layer with {shape.heads} KV heads of {shape.head_dim} and {reach}"
            )
        return layers[-1]

    def _refuse(self, reason: str) -> NoReturn:
        raise OptionError(
            f"the draft head {self._name} was made for another model: {reason}; "
            "give the head that was published with this one"
        )
