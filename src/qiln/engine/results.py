"""What the engine hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from qiln.record import Record

if TYPE_CHECKING:
    from qiln.chat.reply import Part, ToolCall

FinishReason = Literal["stop", "length", "cancelled"]
Alternatives = dict[int, float]  # token id to log-probability, likeliest first


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Timings(Record):
    """Seconds since the request was submitted."""

    queued: float  # until its first step began
    first_token: float
    total: float
    decode_rate: float  # tokens a second after the first; 0 if there were no more


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Result(Record):
    """Log-probabilities are the model's own, before temperature, penalties, bias and grammar."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_token: int | None  # the token that ended it, which is in neither text nor token_ids
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that the prefix cache supplied
    timings: Timings
    logprobs: list[float] | None = None
    top_logprobs: list[Alternatives] | None = None
    prompt_logprobs: list[float | None] | None = None  # the first token has none
    prompt_top_logprobs: list[Alternatives | None] | None = None
    # In a conversation, `text` is taken apart into these.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: "list[ToolCall]" = field(default_factory=list)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Piece(Record):
    """What is new since the previous piece. Text can lag behind its tokens, and can be empty."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[Alternatives] | None = None
    prompt_logprobs: list[float | None] | None = None  # on the first piece
    prompt_top_logprobs: list[Alternatives | None] | None = None
    result: Result | None = None  # on the last piece
    parts: "Sequence[Part]" = ()  # in a conversation: reasoning, content and calls
    # On the last piece, if it has log-probabilities: the stop token's, and its alternatives.
    stop_logprobs: tuple[float, Alternatives] | None = None
    cached_tokens: int = 0  # of the prompt, as in the result

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if self.result else None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Stats(Record):
    """The engine's state now, and its counts since it started."""

    running: int
    waiting: int
    free_pages: int  # including those that only the prefix cache holds
    total_pages: int
    touched_pages: int  # those that have ever been used, and so take memory
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    preemptions: int
    steps: int
    step_seconds: float  # of the last finished step
    stalled_seconds: float  # how long the step in progress has run; 0 when idle
    error: str | None  # why the engine takes no more requests
