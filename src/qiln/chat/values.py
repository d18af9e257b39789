"""Reads arguments as they arrive, in JSON or a notation like it, and hands them on as JSON."""

import json
import math
import re
from typing import Any

from qiln.chat.scanner import SPACE, Malformed, Scanner, Sink, Steps

NAME = re.compile(r"[^\s<>\[\](){},=\"']*")
_OUTSIDE_STRINGS = re.compile(r"[\s,:0-9eE.+\-truefalsn]*")
_WITHIN_STRINGS = re.compile(r'[^"\\\x00-\x1f]*')
_SCALAR = re.compile(r"[^,\]})<]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_DEEPEST = 64


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """A sink for the inside of a JSON string."""
    return lambda text: sink(to_json(text)[1:-1])


def load_json(text: str) -> Any:
    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError
        return value

    try:
        return json.loads(text, parse_constant=finite, parse_float=finite)
    except (ValueError, RecursionError):
        raise Malformed from None


def load_word(text: str) -> Any:
    """JSON, or a constant of Python's, which is what templates print."""
    return load_json(_PYTHON_WORDS.get(text.strip(), text))


def read_json(scan: Scanner, sink: Sink) -> Steps[None]:
    """One object, array or string. This finds its end; `load_json` judges it."""
    yield from scan.run(SPACE)
    depth = 0
    while True:
        if depth:
            yield from scan.stream(_OUTSIDE_STRINGS, sink)
        if (yield from scan.peek()) not in '{}[]"':
            raise Malformed
        sink(character := (yield from scan.character()))
        if character == '"':
            yield from _rest_of_string(scan, sink)
        else:
            depth += 1 if character in "{[" else -1
        if depth > _DEEPEST:
            raise Malformed
        if depth <= 0:
            return


def _rest_of_string(scan: Scanner, sink: Sink) -> Steps[None]:
    while True:
        yield from scan.stream(_WITHIN_STRINGS, sink)
        character = yield from scan.character()
        if character == '"':
            return sink(character)
        if character == "\\":
            sink(character + (yield from scan.character()))
        else:  # a raw line break, which small models write
            escaping(sink)(character)


class Notation:
    """JSON's arrays and objects, with strings and keys of its own."""

    def string(self, scan: Scanner, sink: Sink) -> Steps[bool]:
        """Reads a string, if one comes next."""
        raise NotImplementedError

    def key(self, scan: Scanner, sink: Sink) -> Steps[None]:
        raise NotImplementedError

    def value(self, scan: Scanner, sink: Sink, depth: int = 0) -> Steps[None]:
        yield from scan.run(SPACE)
        if depth > _DEEPEST:
            raise Malformed
        if opener := (yield from scan.take("{", "[", "(")):
            closer = {"{": "}", "[": "]", "(": ")"}[opener]
            yield from self.items(scan, sink, closer, ":" if opener == "{" else "", depth + 1)
        elif not (yield from self.string(scan, sink)):
            sink(to_json(self.scalar((yield from scan.word(_SCALAR)))))

    def scalar(self, text: str) -> Any:
        return load_word(text)

    def items(
        self, scan: Scanner, sink: Sink, closer: str, assign: str, depth: int = 0
    ) -> Steps[None]:
        """What follows an opening bracket: an object if `assign` follows keys, else an array."""
        sink("{" if assign else "[")
        separator = ""
        while True:
            yield from scan.run(SPACE)
            if (yield from scan.take(closer)):
                break
            sink(separator)
            separator = ", "
            if assign:
                if not (yield from self.string(scan, sink)):
                    yield from self.key(scan, sink)
                yield from scan.expect(assign)
                sink(": ")
            yield from self.value(scan, sink, depth)
            if (yield from scan.expect(",", closer)) == closer:
                break
        sink("}" if assign else "]")
