"""Calls written as in Python: `name(key=value)`. Nothing is evaluated."""

import re
from typing import TYPE_CHECKING

from qiln.chat.output import Output
from qiln.chat.reply import ToolCall
from qiln.chat.scanner import SPACE, Malformed, Scanner, Sink, Steps
from qiln.chat.tools import Tool
from qiln.chat.values import NAME, Notation, escaping, to_json

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_KEY = re.compile(r"[^\s=:,(){}]*")
_HEX_DIGITS = {"x": 2, "U": 8}


class _Python(Notation):
    def string(self, scan: Scanner, sink: Sink) -> Steps[bool]:
        quote = yield from scan.take('"""', "'''", '"', "'")
        if not quote:
            return False
        sink('"')
        while (yield from scan.until((quote, "\\"), escaping(sink))) != quote:
            yield from scan.character()
            sink((yield from _escape(scan)))
        scan.advance(len(quote))
        sink('"')
        return True

    def key(self, scan: Scanner, sink: Sink) -> Steps[None]:
        sink(to_json((yield from scan.word(_KEY))))


def _escape(scan: Scanner) -> Steps[str]:
    """From what follows a backslash, to JSON."""
    letter = yield from scan.character()
    if letter in '"\\/bfnrtu':
        return "\\" + letter
    if letter not in _HEX_DIGITS:
        return {"'": "'", "\n": ""}.get(letter, to_json("\\" + letter)[1:-1])
    digits = ""
    for _ in range(_HEX_DIGITS[letter]):
        digits += yield from scan.character()
    try:
        return to_json(chr(int(digits, 16)))[1:-1]
    except (ValueError, OverflowError):
        raise Malformed from None


def read_call(scan: Scanner, out: Output) -> Steps[None]:
    yield from scan.run(SPACE)
    name = yield from scan.word(NAME)
    yield from scan.expect("(")
    out.begin_call(name)
    yield from _Python().items(scan, out.arguments, ")", "=")
    out.end_call()


def read_list(scan: Scanner, out: Output) -> Steps[None]:
    separator = yield from scan.expect("[")
    while separator != "]":
        yield from read_call(scan, out)
        separator = yield from scan.expect(",", "]")


def write_call(call: ToolCall) -> str:
    arguments = (
        f"{key}={value if isinstance(value, bool | None) else to_json(value)}"
        for key, value in call.arguments.items()
    )
    return f"{call.name}({', '.join(arguments)})"


def call_rule(rules: "Rules", tool: Tool) -> str:
    def argument(key: str, schema: object) -> str:
        return f'{key} "=" {rules.printed(schema, tool)}'

    arguments = rules.members(tool.parameters, tool, argument, "COMMA")
    return f'{rules.literal(tool.name + "(")} {arguments} ")"'
