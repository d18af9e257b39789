"""One line of a prompts file, or one row of a table, once it has been read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qiln.chat.conversation import as_prompt
from qiln.engine.sampling.settings import Sampling
from qiln.errors import RequestError

Cells = dict[str, Any]  # by the names of their columns


@dataclass(frozen=True)
class Row:
    number: int
    cells: Cells
    problem: str | None = None


@dataclass(frozen=True)
class Entry:
    line: int
    prompt: str | list[Any]  # a text, token ids or messages
    sampling: Sampling
    adapter: str | None = None
    raw: bool = False  # a text goes to the model as it is, without the chat template
    id: Any = None  # the caller's own label, given back with the result
    chat: Mapping[str, Any] = field(default_factory=dict)  # fields of `Chat` besides its messages
    cells: Cells | None = field(default=None, compare=False)  # its row, which the result joins

    def as_prompt(self, system: str | None, has_template: bool) -> Any:
        return as_prompt(self.prompt, self.raw, system, has_template, self.chat)


@dataclass(frozen=True)
class BadLine:
    line: int
    problem: str
    id: Any = None
    cells: Cells | None = field(default=None, compare=False)


Item = Entry | BadLine


def must_be_whole(item: Entry) -> bool:
    """Whether the reply's fields become columns, so that a part of it is no result."""
    return item.cells is not None and item.sampling.json_schema is not None


class FailedResult(RequestError):
    """A failure whose `result`, a dataclass, is saved with it."""

    def __init__(self, message: str, result: Any) -> None:
        super().__init__(message)
        self.result = result
