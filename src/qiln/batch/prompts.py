"""A prompts file: text with a prompt a line, or JSON Lines with a request a line."""

import io
import json
from ast import literal_eval
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from reprlib import repr as brief
from typing import Any

from qiln.batch.entry import BadLine, Cells, Entry, Row
from qiln.batch.formats import input_format, is_request
from qiln.batch.lines import Lines
from qiln.engine.sampling.settings import SAMPLING_NAMES, Sampling
from qiln.errors import OptionError, RequestError
from qiln.wording import suggestion

_OWN_FIELDS = ("prompt", "messages", "adapter", "raw", "id")
CHAT_FIELDS = (
    "tools", "tool_choice", "parallel_tool_calls", "template_kwargs", "reasoning_effort",
    "continue_final_message",
)  # fmt: skip
_MAX_DEPTH = 64


def open_lines(path: str, encoding: str | None) -> Lines:
    """The path "-" is standard input."""
    name = "standard input" if path == "-" else path
    try:
        file = io.FileIO(0, closefd=False) if path == "-" else io.FileIO(path)
        return Lines(io.BufferedReader(file), name, encoding)
    except OSError as error:
        raise RequestError(f"cannot read {name}: {error.strerror}") from error


class PromptsFile:
    """Reads the lines as they are asked for."""

    def __init__(
        self, lines: Lines, path: str, format: str | None = None, sheet: str | None = None
    ) -> None:
        self.lines, self.is_guessed, self.sheet = lines, format is None, sheet
        self.format = format or input_format(path, lines)
        if sheet is not None and self.format != "xlsx":
            raise OptionError(f"--sheet is for a workbook, but {lines.name} is {self.format}")
        if self.format not in ("parquet", "xlsx"):
            lines.require_text()

    def rows(self) -> Iterator[Row]:
        """From the first line, except in a pipe. A line of text has the one cell `prompt`."""
        if self.lines.rewinds:
            self.lines.rewind()
        for number, text in self.lines:
            if isinstance(text, RequestError):
                yield Row(number, {}, str(text))
            elif self.format == "text":
                is_json = self.is_guessed and is_request(text)
                problem = "this is JSON Lines among plain text; give --prompts-format"
                yield Row(number, {"prompt": text}, problem if is_json else None)
            else:
                try:
                    yield Row(number, _fields(text))
                except RequestError as error:
                    yield Row(number, {}, str(error))

    def entries(
        self,
        sampling: Sampling,
        adapter: str | None,
        raw: bool,
        chat: Mapping[str, Any] | None = None,
        greedy: Sampling | None = None,
    ) -> Iterator[Entry | BadLine]:
        """The arguments are the defaults, which a JSON line can override.

        `greedy` takes the place of `sampling` for a line that sets its temperature to 0.
        """
        default = Entry(0, "", sampling, adapter, raw, chat=chat or {})
        return (read_request(row, default, greedy) for row in self.rows())


def read_request(row: Row, default: Entry, greedy: Sampling | None) -> Entry | BadLine:
    """For a row whose cells are a prompt and its settings."""
    if row.problem:
        return BadLine(row.number, row.problem)
    # Tables that are saved as JSON Lines have null in their empty cells, and 8.0 for 8.
    fields = {
        name: int(item) if name in SAMPLING_NAMES and _is_whole_float(item) else item
        for name, item in row.cells.items()
        if item is not None or name == "adapter"
    }
    sampling = greedy if greedy and fields.get("temperature") == 0 else default.sampling
    try:
        return _entry(fields, replace(default, line=row.number, sampling=sampling))
    except RequestError as error:
        return BadLine(row.number, str(error), fields.get("id"))


def messages_in(cell: Any) -> list[Any]:
    value = nested_in(cell)
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise RequestError(
            f'"messages" must be a list of objects with a role and content, not {brief(cell)}'
        )
    return value


def nested_in(cell: Any) -> Any:
    """A table may hold a list as text: as JSON, or as pandas writes one to CSV."""
    if isinstance(cell, str | bytes):
        for parse in (json.loads, lambda text: json.loads(json.dumps(literal_eval(text.strip())))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(value := parse(cell), list) and not _is_too_deep(value):
                    return value
    return cell


def _fields(line: str) -> Cells:
    if line.startswith(("#", "//")):
        raise RequestError("not valid JSON: JSON Lines has no comments; remove this line")
    try:
        value = json.loads(line, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        where = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise RequestError(f"not valid JSON{where}: {getattr(error, 'msg', error)}") from None
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise RequestError(f'expected an object such as {{"prompt": "..."}}, not {brief(value)}')
    if _is_too_deep(value):
        raise RequestError(f"the JSON is nested more than {_MAX_DEPTH} deep")
    return value


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        holders = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in holders for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a name is given twice")
    return fields


def _entry(fields: dict[str, Any], default: Entry) -> Entry:
    known = (*_OWN_FIELDS, *CHAT_FIELDS, *SAMPLING_NAMES)
    for name in fields:
        if name not in known:
            hint = suggestion(name.lower(), known) or (
                '; data of your own can go under "id", or stay where it is with --prompt-template'
            )
            raise RequestError(f"unknown field {brief(name)}{hint}")
    if ("prompt" in fields) == ("messages" in fields):
        raise RequestError('give either "prompt" or "messages"')
    prompt = fields.get("prompt", fields.get("messages"))
    if "messages" in fields:
        prompt = messages_in(prompt)
    elif not isinstance(prompt, str | list):
        raise RequestError(f'"prompt" must be a text or a list of token ids, not {brief(prompt)}')
    adapter, raw = fields.get("adapter", default.adapter), fields.get("raw", default.raw)
    if not isinstance(adapter, str | None) or not isinstance(raw, bool):
        raise RequestError('"adapter" must be a name or null, and "raw" must be true or false')
    sampling = default.sampling
    if settings := {name: fields[name] for name in SAMPLING_NAMES if name in fields}:
        sampling = Sampling(**{**vars(sampling), **settings})
    chat = {**default.chat, **{name: fields[name] for name in CHAT_FIELDS if name in fields}}
    return Entry(default.line, prompt, sampling, adapter, raw, fields.get("id"), chat)
