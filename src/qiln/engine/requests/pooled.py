"""A request for one vector: an embedding, or a classifier's scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import cast

import numpy as np

from qiln.engine.requests.request import LoadedAdapter, Request, check_finite
from qiln.engine.results import FinishReason, Result
from qiln.engine.sampling.settings import Sampling
from qiln.prompt import Made, Prompt, Source, Span
from qiln.runner import Chunk, Floats

_ONE_ROW = Sampling(max_tokens=1)


def _last_row(rows: Floats) -> Floats:
    return np.array(rows[-1])


@dataclass(frozen=True, slots=True)
class PooledInput:
    prompt: Prompt
    width: int  # of the vector; a step's rows are as wide as its widest adapter's
    adapter: LoadedAdapter | None = None
    finish: Callable[[Floats], Floats] = _last_row  # makes the vector of the graph's rows
    first_row: int | None = None  # a row is wanted for each token from this one on, not just one

    def start(self, streamed: bool) -> Request:
        return _PooledRequest(self)


@dataclass(frozen=True, slots=True)
class PooledSource:
    """The source's graph makes the vector, so it never joins a step."""

    source: Source
    adapter: LoadedAdapter | None = None
    finish: Callable[[Floats], Floats] = _last_row

    def start(self, streamed: bool) -> Request:
        prompt = Prompt([0], [Span(0, 1, self.source)])
        return _SourceRequest(PooledInput(prompt, 0, self.adapter, self.finish))


@dataclass(frozen=True, slots=True, kw_only=True)
class PooledResult(Result):
    vector: Floats | None  # None if it was cancelled


class _PooledRequest(Request):
    def __init__(self, given: PooledInput) -> None:
        super().__init__(
            given.prompt, _ONE_ROW, ctx_len=len(given.prompt.tokens), adapter=given.adapter
        )
        self.finish_reason = None
        self._input = given
        self._vector: Floats | None = None
        self._rows: Floats | None = None
        if given.first_row is not None:
            self.wants_logits_from = given.first_row

    def record(self, chunk: Chunk, rows: Floats) -> int:
        end = chunk.start + len(chunk.tokens)
        given = self._input
        if (first := given.first_row) is not None and len(rows):
            if self._rows is None:
                self._rows = np.empty((len(self.tokens) - first, given.width), np.float32)
            self._rows[end - first - len(rows) : end - first] = rows[:, : given.width]
        if end == len(self.tokens):
            rows, self._rows = rows[-1:, : given.width] if self._rows is None else self._rows, None
            vector = given.finish(rows)
            check_finite(vector, "outputs")
            self._vector, self.finish_reason = vector, "stop"
        return end

    def _result(self, reason: FinishReason) -> Result:
        result = super()._result(reason)
        shared = {field.name: getattr(result, field.name) for field in fields(result)}
        return PooledResult(**shared, vector=self._vector)


class _SourceRequest(_PooledRequest):
    def take_rows(self, rows: Mapping[Source, Made]) -> None:
        ((source, made),) = cast(Mapping[Source, Floats], rows).items()
        self.prompt_length = source.length
        self._vector, self.finish_reason = self._input.finish(made), "stop"
