"""A result as one line of JSON."""

import json
import math
from base64 import b64encode
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from qiln.batch.entry import FailedResult, Item
from qiln.errors import QilnError

Outcome = Any  # a QilnError, or a result: any dataclass


def result_fields(result: Any) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in fields(result)}


def labels(item: Item) -> dict[str, Any]:
    return {"line": item.line} if item.id is None else {"line": item.line, "id": item.id}


def record(item: Item, outcome: Outcome) -> dict[str, Any]:
    label = labels(item)
    if isinstance(outcome, FailedResult):
        return {**label, **result_fields(outcome.result), "error": str(outcome)}
    if isinstance(outcome, QilnError):
        return {**label, "error": str(outcome)}
    return {**label, **result_fields(outcome)}


def json_line(value: dict[str, Any]) -> bytes:
    # A lone surrogate, in a caller's id, comes out as its JSON escape.
    return json_text(value).encode("utf-8", "backslashreplace") + b"\n"


def json_text(value: Any) -> str:
    try:
        return _ENCODER.encode(value)
    except ValueError:  # it holds a number that JSON lacks
        text = json.dumps(value, default=plain)
        return _ENCODER.encode(json.loads(text, parse_constant=lambda word: finite(float(word))))


def finite(number: float) -> float | str | None:
    """NaN is a missing value, and an infinity is spelt as pandas spells it in CSV."""
    return number if math.isfinite(number) else None if math.isnan(number) else str(number)


def plain(value: Any) -> Any:
    """What stands in JSON for a part of a result, or for a typed cell such as a date."""
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=plain)


def parse_record(line: bytes) -> dict[str, Any]:
    """Empty for anything but a whole line with an object on it."""
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) and line.endswith(b"\n") else {}
