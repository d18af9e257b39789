"""A prompts file: text with a prompt a line, or JSON Lines with a request a line."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from qiln.batch.lines import Lines
from qiln.engine.sampling import SAMPLING_NAMES, Sampling
from qiln.errors import RequestError
from qiln.wording import suggestion

FORMATS = ("text", "jsonl")

_OWN_FIELDS = ("prompt", "messages", "adapter", "raw", "id")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_OBJECT_START = re.compile(r'\{\s*"')
_WHOLE_DOCUMENT_START = re.compile(r'[\[{]$|\[\s*[{"]')
_MAX_DEPTH = 64


@dataclass(frozen=True)
class Entry:
    line: int
    prompt: str | list[Any]  # a text, token ids or messages
    sampling: Sampling
    adapter: str | None = None
    raw: bool = False  # a text goes to the model as it is, without the chat template
    id: Any = None  # the caller's own label, given back with the result


@dataclass(frozen=True)
class BadLine:
    line: int
    problem: str
    id: Any = None


def open_lines(path: str, encoding: str | None) -> Lines:
    """The path "-" is standard input."""
    name = "standard input" if path == "-" else path
    try:
        file = io.FileIO(0, closefd=False) if path == "-" else io.FileIO(path)
        return Lines(io.BufferedReader(file), name, encoding)
    except OSError as error:
        raise RequestError(f"cannot read {name}: {error.strerror}") from error


class PromptsFile:
    """Reads as far as the first line to tell the format, and the rest as it is asked for."""

    def __init__(self, lines: Lines, path: str, format: str | None = None) -> None:
        remaining = iter(lines)
        first = next(remaining, None)
        self._lines: Iterable[tuple[int, str | RequestError]] = chain(
            [first] if first else [], remaining
        )
        opening = first[1] if first and isinstance(first[1], str) else ""
        self.format = format or _tell_format(path, opening)

    def entries(
        self, sampling: Sampling, adapter: str | None, raw: bool
    ) -> Iterator[Entry | BadLine]:
        """The arguments are the defaults, which a JSON line can override."""
        for number, text in self._lines:
            if isinstance(text, RequestError):
                yield BadLine(number, str(text))
            elif self.format == "text":
                yield Entry(number, text, sampling, adapter, raw)
            else:
                yield _parse(Entry(number, text, sampling, adapter, raw))


def _tell_format(path: str, opening: str) -> str:
    suffix = Path(path).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise RequestError(
            f"{path} is a table, but prompts come one a line; "
            "convert it to JSON Lines, or pass --prompts-format text if each line is a prompt"
        )
    if _WHOLE_DOCUMENT_START.match(opening) and suffix != ".txt":
        raise RequestError(
            f"{path} is one JSON document, not JSON Lines; put each request on a line of its own "
            "(jq -c '.[]' does), or pass --prompts-format text"
        )
    return "jsonl" if suffix in _JSON_SUFFIXES or _OBJECT_START.match(opening) else "text"


def _parse(default: Entry) -> Entry | BadLine:
    """`default.prompt` holds the line itself."""
    fields: dict[str, Any] = {}
    try:
        fields = _fields(str(default.prompt))
        return _entry(fields, default)
    except RequestError as error:
        return BadLine(default.line, str(error), fields.get("id"))


def _fields(line: str) -> dict[str, Any]:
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
    # Tables that are saved as JSON Lines have null in their empty cells, and 8.0 for 8.
    return {
        name: int(item) if name in SAMPLING_NAMES and _is_whole_float(item) else item
        for name, item in value.items()
        if item is not None or name == "adapter"
    }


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
    known = (*_OWN_FIELDS, *SAMPLING_NAMES)
    for name in fields:
        if name not in known:
            hint = suggestion(name.lower(), known) or '; data of your own can go under "id"'
            raise RequestError(f"unknown field {brief(name)}{hint}")
    if ("prompt" in fields) == ("messages" in fields):
        raise RequestError('give either "prompt" or "messages"')
    prompt = fields.get("prompt", fields.get("messages"))
    if "messages" in fields:
        if not (isinstance(prompt, list) and prompt and all(isinstance(m, dict) for m in prompt)):
            raise RequestError('"messages" must be a list of objects with a role and content')
    elif not isinstance(prompt, str | list):
        raise RequestError(f'"prompt" must be a text or a list of token ids, not {brief(prompt)}')
    adapter, raw = fields.get("adapter", default.adapter), fields.get("raw", default.raw)
    if not isinstance(adapter, str | None) or not isinstance(raw, bool):
        raise RequestError('"adapter" must be a name or null, and "raw" must be true or false')
    sampling = default.sampling
    if settings := {name: fields[name] for name in SAMPLING_NAMES if name in fields}:
        sampling = Sampling(**{**vars(sampling), **settings})
    return Entry(default.line, prompt, sampling, adapter, raw, fields.get("id"))
