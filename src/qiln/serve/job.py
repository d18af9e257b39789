"""The seam between an endpoint, which reads and writes JSON, and the code that runs a request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from qiln.engine.results import Piece, Result
from qiln.engine.sampling import Sampling
from qiln.serve.protocol import JsonObject

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


def finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


class ChoiceWriter(Protocol):
    """Writes one of a reply's choices, either whole or piece by piece."""

    def whole(self, result: Result) -> JsonObject: ...

    def parts(self, piece: Piece) -> Sequence[JsonObject]:
        """One event's choice each; none while there is nothing to say."""


@dataclass(frozen=True)
class ReplyKind:
    id_prefix: str
    whole: str
    chunk: str


@dataclass(frozen=True)
class Job:
    """A request that has been checked. Each prompt gets `n` choices in a row."""

    prompts: Sequence[Sequence[int]]
    sampling: Sampling
    writer: Callable[[int], ChoiceWriter]  # given the choice's index
