"""Calls whose arguments stand between tags: a text bare, and any other value as JSON."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from qiln.chat.output import Output
from qiln.chat.reply import ToolCall
from qiln.chat.scanner import SPACE, CutShort, Malformed, Scanner, Sink, Steps
from qiln.chat.tools import JSON_TYPES, Tool
from qiln.chat.values import escaping, load_word, to_json

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_QUOTED = re.compile(r'[^"\n]*')
_ATTRIBUTES = re.compile(r"[^<>\n]*")
_NOT_TEXT = ("number", "boolean", "null", "array", "object")


class Arguments:
    """Hands a call's arguments on as one JSON object."""

    def __init__(self, out: Output, name: str) -> None:
        self._out, self._separator = out, ""
        self._tool = out.begin_call(name)
        out.arguments("{")

    def read(
        self, key: str, value: Callable[[Sink], Steps[None]], types: set[str] | None = None
    ) -> Steps[None]:
        """Without `types`, the tool's schema says what the value is."""
        write, types = self._out.arguments, types or self._tool.types_of(key)
        label = f"{self._separator}{to_json(key)}: "
        if types == {"string"}:
            write(f'{label}"')
            yield from value(escaping(write))
            write('"')
        else:
            pieces: list[str] = []
            yield from value(pieces.append)
            text = "".join(pieces)
            if text.strip() or not types or "string" in types:
                write(label + to_json(_typed(text, types)))
            elif "null" in types:
                write(f"{label}null")
            else:
                return  # an empty tag is how a model leaves a parameter out
        self._separator = ", "

    def end(self) -> None:
        self._out.arguments("}")
        self._out.end_call()


def _typed(text: str, types: set[str]) -> Any:
    try:
        value = load_word(text)
    except Malformed:
        return text
    fits = JSON_TYPES[type(value)] in types or "string" not in types
    return value if fits and not isinstance(value, str) else text


def bare(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def closes_value(scan: Scanner, closer: str, followers: Sequence[str], sink: Sink) -> Steps[bool]:
    """At a `closer`. It is part of the value, unless one of `followers` comes next, or nothing."""
    text = scan.advance(len(closer)) + (yield from scan.run(SPACE))
    if (yield from scan.sees(*followers)) or not (yield from scan.peek()):
        return True
    sink(text)
    return False


def value_rules(
    rules: "Rules", schema: Any, tool: Tool, closer: str
) -> tuple[list[str], list[str]]:
    """Each through the `closer`: the rules of the schema's texts, and those of its other values."""
    texts: list[str] = []
    others = [schema]
    if rules.may_be_text(schema, tool):
        texts, others = rules.split_text(schema, tool, closer, (closer,))
    return texts, [f"{rules.json(each, tool)} {rules.literal(closer)}" for each in others]


@dataclass(frozen=True)
class Tags:
    """As in `<invoke name="NAME"><parameter name="KEY">value</parameter></invoke>`."""

    call: str  # up to the name
    key: str  # likewise
    value_end: str
    call_end: str
    tag_end: str = ">"
    gap: str = "\n"  # between tags
    typed: Callable[[str], str] = lambda kind: ""  # the attribute for a value of this JSON type
    numbered: bool = False  # a call has an index
    escapes: bool = False  # & and quotes in names are entities

    def read_call(self, scan: Scanner, out: Output) -> Steps[None]:
        """From just after `call`."""
        name, attributes = yield from self._head(scan)
        arguments = Arguments(out, name)
        if not attributes.endswith("/"):
            while (yield from scan.expect(self.key, self.call_end)) == self.key:
                key, attributes = yield from self._head(scan)
                types = {k for k in ("string", *_NOT_TEXT) if self.typed(k) == attributes != ""}
                yield from arguments.read(key, partial(self._value, scan), types)
        arguments.end()

    def write_call(self, call: ToolCall, number: int) -> str:
        index = f' index="{number + 1}"' if self.numbered else ""
        lines = [f'{self._spelt(call.name)}"{index}{self.tag_end}']
        for key, value in call.arguments.items():
            kind = JSON_TYPES[type(value)].replace("integer", "number")
            head = self.key + self._spelt(key) + self._after_key(kind)
            lines.append(head + bare(value) + self.value_end)
        return self.gap.join([*lines, self.call_end])

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        text, gap = rules.literal, rules.literal(self.gap)

        def parameter(key: str, schema: Any) -> str:
            texts, others = value_rules(rules, schema, tool, self.value_end)
            other = rules.either(text(self._after_key(kind)) for kind in _NOT_TEXT)
            values = [f"{text(self._after_key('string'))} {each}" for each in texts]
            values += [f"{other} {each}" for each in others]
            return f"{text(self.key)} {key} {rules.either(values)} {gap}"

        quote = '"'
        index = f"{text(' index=' + quote)} /[0-9]{{1,3}}/ {text(quote)}" if self.numbered else ""
        members = rules.members(tool.parameters, tool, parameter, "")
        head = f"{text(self._spelt(tool.name) + quote)} {index} {text(self.tag_end + self.gap)}"
        return f"{head} {members} {text(self.call_end)}"

    def _after_key(self, kind: str) -> str:
        return f'"{self.typed(kind)}{self.tag_end}'

    def _head(self, scan: Scanner) -> Steps[tuple[str, str]]:
        name = yield from scan.word(_QUOTED)
        yield from scan.expect('"')
        attributes = yield from scan.word(_ATTRIBUTES)
        yield from scan.expect(self.tag_end)
        if self.escapes:
            name = name.replace("&quot;", '"').replace("&amp;", "&")
        return name, attributes

    def _spelt(self, name: str) -> str:
        return name.replace("&", "&amp;").replace('"', "&quot;") if self.escapes else name

    def _value(self, scan: Scanner, sink: Sink) -> Steps[None]:
        while (yield from scan.until((self.value_end,), sink)):
            if (yield from closes_value(scan, self.value_end, (self.key, self.call_end), sink)):
                return
        raise CutShort
