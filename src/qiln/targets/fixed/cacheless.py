"""Runs the graphs that retain nothing, and chooses the runner for a graph."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qiln.errors import RequestError
from qiln.info import GraphInfo, ModelInfo, Output
from qiln.runner import Chunk, SourceKv, StepResult
from qiln.targets.fixed.runner import FixedRunner, Outputs, SessionRunner
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.signature import Array


class CachelessRunner(SessionRunner):
    """A run has a row for each slot, as long as the context."""

    def __init__(self, session: Session, info: ModelInfo, graph: GraphInfo) -> None:
        rows, window = session.signature.dims("attention_mask")
        super().__init__(session, info, graph, window, rows, rows * window)


class WindowRunner(CachelessRunner):
    """Generates by running a sequence's whole window, padded on the left, again for every token.

    A slot holds the sequence's inputs, in place of its KV.
    """

    def __init__(self, session: Session, info: ModelInfo, graph: GraphInfo) -> None:
        super().__init__(session, info, graph)
        self._held = self._blank_inputs()

    def _fill(self, chunks: Sequence[Chunk], outputs: Outputs) -> None:
        for chunk in chunks:
            for held in self._held.values():
                held[chunk.pages[0], chunk.start :] = 0
            self._put(self._held, chunk.pages[0], chunk.start, chunk)
        first_rows = np.cumsum([0, *(chunk.wanted for chunk in chunks)])
        for turn in range(max((chunk.wanted for chunk in chunks), default=0)):
            due = [index for index, chunk in enumerate(chunks) if chunk.wanted > turn]
            results = self._run([chunks[index] for index in due], turn)
            for name, output in outputs.items():
                output[first_rows[due] + turn] = results[name][: len(due), -1]

    def _run(self, chunks: Sequence[Chunk], turn: int) -> dict[Output, Array]:
        inputs = self._blank_inputs()
        inputs["attention_mask"][:, -1] = 1  # an idle row is one token long
        for row, chunk in enumerate(chunks):
            length = chunk.start + len(chunk.tokens) - chunk.wanted + turn + 1
            for name, held in self._held.items():
                inputs[name][row, -length:] = held[chunk.pages[0], :length]
        return self._call(inputs)


class WholeInputRunner(CachelessRunner):
    """Runs a graph that does not generate, on whole inputs that are padded on the right."""

    def __init__(self, session: Session, info: ModelInfo, graph: GraphInfo) -> None:
        super().__init__(session, info, graph)
        self.limits = replace(self.limits, whole_inputs=True)

    def _check(self, chunks: Sequence[Chunk]) -> None:
        if any(chunk.start for chunk in chunks):
            raise RequestError("this model takes each text whole")
        merge = self._graph.merge
        if any(x.wanted * merge > len(x.tokens) for x in chunks):
            raise RequestError(f"this graph gives one row for each {merge} tokens")
        super()._check([replace(chunk, pages=[row]) for row, chunk in enumerate(chunks)])

    def _fill(self, chunks: Sequence[Chunk], outputs: Outputs) -> None:
        inputs = self._blank_inputs()
        inputs["attention_mask"][:, 0] = 1  # an idle row is one token long
        for row, chunk in enumerate(chunks):
            self._put(inputs, row, 0, chunk)
            if chunk.source:
                self._put_source(inputs, row, chunk.source)
        for name, result in self._call(inputs).items():
            if result.ndim == 2:
                outputs[name][:] = result[: len(chunks)]
                continue
            merge = self._graph.merge
            texts = (result[row, : len(x.tokens) // merge] for row, x in enumerate(chunks))
            pairs = zip(texts, chunks, strict=True)
            outputs[name][:] = np.concatenate([x[len(x) - chunk.wanted :] for x, chunk in pairs])


class EncoderRunner(WholeInputRunner):
    """Its "memory" has a row for every token, however few are wanted of its result."""

    def step(self, chunks: Sequence[Chunk]) -> StepResult:
        self._check(chunks)
        outputs = super().step([replace(x, wanted=len(x.tokens)) for x in chunks]).outputs
        ends = np.cumsum([len(chunk.tokens) for chunk in chunks])
        rows = [
            outputs["hidden"][end - x.wanted : end] for x, end in zip(chunks, ends, strict=True)
        ]
        sources = [SourceKv(len(part), part) for part in np.split(outputs["memory"], ends[:-1])]
        return StepResult({"hidden": np.concatenate(rows)}, [None] * len(chunks), sources)


def runner_for(session: Session, info: ModelInfo, graph: GraphInfo) -> SessionRunner:
    if graph.form != "cacheless":
        return FixedRunner(session, info, graph)
    if "memory" in graph.outputs:
        return EncoderRunner(session, info, graph)
    return (WindowRunner if graph.generates else WholeInputRunner)(session, info, graph)
