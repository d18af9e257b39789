"""A result as one line of JSON, and the digest of the request that it answers."""

import json
from base64 import b64encode
from dataclasses import MISSING, asdict, fields, is_dataclass, replace
from typing import Any

from xxhash import xxh3_64_hexdigest

from qiln.batch.entry import BadLine, Entry, FailedResult
from qiln.engine.sampling.settings import Sampling
from qiln.errors import QilnError
from qiln.store.migrations.results_1 import ALWAYS_DIGESTED

Item = Entry | BadLine
Outcome = Any  # a QilnError, or a result: any dataclass


def result_fields(result: Any) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in fields(result)}


def record(item: Item, outcome: Outcome) -> dict[str, Any]:
    label = {"line": item.line} if item.id is None else {"line": item.line, "id": item.id}
    if isinstance(outcome, FailedResult):
        return {**label, **result_fields(outcome.result), "error": str(outcome)}
    if isinstance(outcome, QilnError):
        return {**label, "error": str(outcome)}
    return {**label, **result_fields(outcome)}


def json_line(value: dict[str, Any]) -> bytes:
    # A lone surrogate, in a caller's id, comes out as its JSON escape.
    text = json.dumps(value, ensure_ascii=False, default=plain)
    return text.encode("utf-8", "backslashreplace") + b"\n"


def plain(value: Any) -> Any:
    """What stands in JSON for a part of a result, or for a typed cell such as a date."""
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def parse_record(line: bytes) -> dict[str, Any]:
    """Empty for anything but a whole line with an object on it."""
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) and line.endswith(b"\n") else {}


def must_be_whole(item: Entry) -> bool:
    """Whether the reply's fields become columns, so that a part of it is no result."""
    return item.cells is not None and item.sampling.json_schema is not None


def request_digest(settings: str, item: Item) -> str:
    if isinstance(item, Entry) and must_be_whole(item):
        # A complete reply does not depend on max_tokens, so a later run may raise it.
        item = replace(item, sampling=replace(item.sampling, max_tokens=None))
    return xxh3_64_hexdigest(f"({settings!a}, {_digest_text(item)})".encode())


def _digest_text(value: object) -> str:
    """As `ascii`, but leaves out fields at their defaults, so a new field changes no digest."""
    if not isinstance(value, Entry | BadLine | Sampling):
        return ascii(value)
    shown = []
    for field in fields(value):
        held, factory = getattr(value, field.name), field.default_factory
        default = field.default if factory is MISSING else factory()
        if field.name in ALWAYS_DIGESTED or (field.compare and held != default):
            shown.append(f"{field.name}={_digest_text(held)}")
    return f"{type(value).__name__}({', '.join(shown)})"
