"""The columns that results add to a table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from qiln.batch.entry import Cells
from qiln.batch.tables.fields import reply_fields
from qiln.batch.tables.table import folded
from qiln.engine.results import Result


@dataclass(frozen=True)
class ResultFields:
    """What one command gives for a row."""

    always: Mapping[str, str]  # with the kind of value that each holds
    others: Sequence[str] = ()


_USUAL = {
    "text": "string",
    "finish_reason": "string",
    "prompt_tokens": "integer",
    "token_ids": "list of integer",
}
GENERATED = ResultFields(_USUAL, [each.name for each in fields(Result) if each.name not in _USUAL])
EMBEDDED = ResultFields({"embedding": "list of float32", "prompt_tokens": "integer"})
_ABOUT_THE_RUN = ("timings", "cached_tokens", "stop_token")


def fields_in_use(kind: ResultFields, record: Mapping[str, Any]) -> Iterable[str]:
    """Those of `kind.others` that would tell a table's reader something."""
    for name in kind.others:
        value = record.get(name)
        is_repeat = name == "content" and value == record.get("text")
        if value not in (None, []) and not is_repeat and name not in _ABOUT_THE_RUN:
            yield name


class ResultColumns:
    """A name that is taken, in any letter case, gets the prefix `result_`."""

    def __init__(
        self, columns: Sequence[str], kind: ResultFields, reply: Mapping[str, str | None]
    ) -> None:
        """`reply` has the fields of the JSON schema, if there is one."""
        self._taken = set(map(folded, columns))
        self._own = {name: self._free(name) for name in (*kind.always, "error")}
        self._reply = {name: self._free(name) for name in reply}
        self._own |= {name: self._free(name) for name in kind.others}
        self.kinds = {self._own[name]: each for name, each in kind.always.items()}
        self.kinds |= {self._reply[name]: each for name, each in reply.items() if each}
        own = (self._own[name] for name in (*kind.always, *kind.others, "error"))
        self.names = [*self._reply.values(), *own]

    def leave_out(self, fields: Iterable[str]) -> None:
        for name in fields:
            self.names.remove(self._own.pop(name))

    def cells(self, record: dict[str, Any]) -> Cells:
        reply = reply_fields(record) if self._reply else {}
        cells = {column: reply.get(name) for name, column in self._reply.items()}
        cells |= {column: record.get(name) for name, column in self._own.items()}
        return {name: cells[name] for name in self.names}

    def _free(self, name: str) -> str:
        while folded(name) in self._taken:
            name = f"result_{name}"
        self._taken.add(folded(name))
        return name
