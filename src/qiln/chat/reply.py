"""A parsed reply, whole and in parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from qiln.record import Record

JsonObject = dict[str, Any]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ToolCall(Record):
    name: str
    arguments: JsonObject


@dataclass(frozen=True, eq=False, repr=False)
class Reasoning(Record):
    """The markers round a model's reasoning."""

    opener: str
    closer: str
    resume: str = ""  # what must come between the closer and the answer


class Part(NamedTuple):
    """One step of a reply as it streams.

    A call is `call` (its name), `arguments` (pieces of JSON), and then `called` or `dropped`. The
    pieces of a dropped call, which was cut short or malformed, never add up to valid JSON.
    It is a tuple because callers unpack it.
    """

    kind: Literal["reasoning", "content", "call", "arguments", "called", "dropped"]
    text: str = ""
    call: ToolCall | None = None  # with `called`, whose text is all of the arguments' JSON


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Reply(Record):
    content: str
    reasoning: str | None
    tool_calls: list[ToolCall]

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Reply":
        return cls(
            "".join(part.text for part in parts if part.kind == "content"),
            "".join(part.text for part in parts if part.kind == "reasoning") or None,
            [part.call for part in parts if part.call],
        )
