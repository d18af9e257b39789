"""The seam between a protocol, which reads and writes JSON, and the code that runs a request."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from qiln.engine.requests.intake import PromptLike
from qiln.engine.results import Piece
from qiln.engine.sampling.settings import Sampling
from qiln.serve.errors import ApiError
from qiln.serve.service import ServedModel

EVENT_STREAM = "text/event-stream; charset=utf-8"


@dataclass(frozen=True)
class Job:
    """Each prompt gets `n` choices in a row."""

    served: ServedModel
    prompts: Sequence[PromptLike]
    sampling: Sampling
    stream: bool
    n: int = 1
    media_type: str = EVENT_STREAM  # of a stream


@dataclass(frozen=True)
class Waiting:
    """What a stream can say before its model is loaded, and so before it has a `Writer`."""

    heartbeat: Callable[[], str]
    failure: Callable[[ApiError], str]
    media_type: str = EVENT_STREAM


class Writer(Protocol):
    """Writes one reply. `ends` are the last pieces of its choices, which hold their results."""

    id: str

    def whole(self, prompts: Sequence[list[int]], ends: Sequence[Piece]) -> Iterable[str]:
        """The reply's JSON, in portions. `prompts` has each choice's tokens."""

    def opening(self, prompts: Sequence[list[int]]) -> str:
        """This and the following are the events of a stream."""

    def events(self, choice: int, piece: Piece) -> str: ...

    def heartbeat(self) -> str:
        """Says nothing, in a way that tells the protocol's clients to go on waiting."""

    def closing(self, ends: Sequence[Piece]) -> str: ...

    def failure(self, error: ApiError) -> str: ...
