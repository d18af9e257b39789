"""A request for one vector: an embedding, or a classifier's scores."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from qiln.engine.requests.request import LoadedAdapter, Request, check_finite
from qiln.engine.results import FinishReason, Result
from qiln.engine.sampling.settings import Sampling
from qiln.prompt import Prompt, Source, Span
from qiln.runner import Chunk, Floats

_ONE_ROW = Sampling(max_tokens=1)


@dataclass(frozen=True, slots=True)
class PooledInput:
    prompt: Prompt
    width: int  # of the vector; a step's rows are as wide as its widest adapter's
    adapter: LoadedAdapter | None = None

    def start(self, streamed: bool) -> Request:
        return _PooledRequest(self)


@dataclass(frozen=True, slots=True)
class PooledPicture:
    """The source's graph makes the vector, so it never joins a step."""

    source: Source
    adapter: LoadedAdapter | None = None

    def start(self, streamed: bool) -> Request:
        prompt = Prompt([0], [Span(0, 1, self.source)])
        return _PictureRequest(PooledInput(prompt, 0, self.adapter))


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


class _PictureRequest(_PooledRequest):
    def take_rows(self, rows: Mapping[Source, Floats]) -> None:
        ((source, (vector,)),) = rows.items()
        self.prompt_length = source.length
        self._vector, self.finish_reason = vector.copy(), "stop"
