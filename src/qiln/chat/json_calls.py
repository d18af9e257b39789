"""Reads calls that are written as JSON objects."""

from typing import Any

from qiln.chat.output import Output
from qiln.chat.scanner import SPACE, Malformed, Scanner, Steps
from qiln.chat.values import load_json, read_json, to_json


def _json_value(scan: Scanner) -> Steps[Any]:
    pieces: list[str] = []
    yield from read_json(scan, pieces.append)
    return load_json("".join(pieces))


def read_json_call(scan: Scanner, out: Output, *, marked: bool = True) -> Steps[None]:
    """`{"name": ..., "arguments": {...}}`. Without a marker before it, it needs both."""
    fields: dict[str, Any] = {}
    streamed = False
    separator = yield from scan.expect("{")
    while separator != "}":
        key = yield from _json_value(scan)
        key = "arguments" if key == "parameters" else key
        if key not in ("name", "arguments", "id", "type") or key in fields:
            raise Malformed
        yield from scan.expect(":")
        yield from scan.run(SPACE)
        if key == "arguments" and "name" in fields and (yield from scan.peek()) == "{":
            out.begin_call(fields["name"])
            yield from read_json(scan, out.arguments)
            fields[key] = streamed = True
        else:
            fields[key] = yield from _json_value(scan)
        separator = yield from scan.expect(",", "}")
    if not streamed:
        arguments = fields.get("arguments", {} if marked else None)
        if isinstance(arguments, str):
            arguments = load_json(arguments)
        if not isinstance(arguments, dict):
            raise Malformed
        out.begin_call(fields.get("name"))
        out.arguments(to_json(arguments))
    out.end_call()


def read_json_calls(scan: Scanner, out: Output) -> Steps[None]:
    """One call, or a list of them."""
    yield from scan.run(SPACE)
    listed = yield from scan.take("[")
    yield from read_json_call(scan, out)
    while listed and (yield from scan.expect(",", "]")) == ",":
        yield from read_json_call(scan, out)
