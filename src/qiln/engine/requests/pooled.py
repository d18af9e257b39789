"""A request for one vector: an embedding, or a classifier's scores."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from qiln.engine.requests.request import LoadedAdapter, Request, check_finite
from qiln.engine.results import FinishReason, Result
from qiln.engine.sampling.settings import Sampling
from qiln.info import Input
from qiln.runner import Chunk, Floats

_ONE_ROW = Sampling(max_tokens=1)


@dataclass(frozen=True, slots=True)
class PooledInput:
    tokens: list[int]  # from `Intake.read_prompt`
    width: int  # of the vector; a step's rows are as wide as its widest adapter's
    adapter: LoadedAdapter | None = None
    second_segment: int | None = None  # as in `Chunk`
    pool_from: int = 0

    def start(self, streamed: bool) -> Request:
        return _PooledRequest(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class PooledResult(Result):
    vector: Floats | None  # None if it was cancelled


class _PooledRequest(Request):
    def __init__(self, given: PooledInput) -> None:
        super().__init__(given.tokens, _ONE_ROW, ctx_len=len(given.tokens), adapter=given.adapter)
        self.finish_reason = None
        self._input = given
        self._vector: Floats | None = None
        if given.second_segment is not None:  # token types change the KV
            self.salt += f" second segment {given.second_segment}"

    def chunk(self, count: int, draft: Sequence[int] = ()) -> Chunk:
        second, pool_from = self._input.second_segment, self._input.pool_from
        chunk = super().chunk(count)
        inputs: dict[Input, Any] = {"pool_from": np.array([pool_from])} if pool_from else {}
        if second is not None:
            inputs["token_type_ids"] = np.arange(chunk.start, chunk.start + count) >= second
        return replace(chunk, inputs=inputs)

    def record(self, chunk: Chunk, rows: Floats) -> int:
        end = chunk.start + len(chunk.tokens)
        if end == len(self.tokens):
            vector = rows[-1, : self._input.width].copy()
            check_finite(vector, "outputs")
            self._vector, self.finish_reason = vector, "stop"
        return end

    def _result(self, reason: FinishReason) -> Result:
        result = super()._result(reason)
        shared = {field.name: getattr(result, field.name) for field in fields(result)}
        return PooledResult(**shared, vector=self._vector)
