"""Syntaxes whose calls stand together in a section, and whose releases spell that differently."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from qiln.chat.output import Output
from qiln.chat.reply import ToolCall
from qiln.chat.scanner import Scanner, Steps
from qiln.chat.syntax import Syntax
from qiln.chat.tagged import Tags
from qiln.chat.tools import Tool

if TYPE_CHECKING:
    from qiln.chat.rules import Rules


class Section(Syntax):
    """One dialect. It reads the calls of its whole family, and writes and enforces its own."""

    call_opener: str
    gap = ""  # before each call, and before the closer
    family: "tuple[Section, ...]" = ()

    def is_shown_by(self, template: str) -> bool:
        return self.opener in template

    def dialect_for(self, template: str) -> Syntax:
        return next((each for each in self.family if each.is_shown_by(template)), self)

    def read_call(self, scan: Scanner, out: Output) -> Steps[None]:
        """This and the next two begin after the `call_opener`."""
        raise NotImplementedError

    def write_call(self, call: ToolCall, number: int) -> str:
        raise NotImplementedError

    def next_marker(self, scan: Scanner) -> Steps[str]:
        return (yield from scan.expect(self.call_opener, self.closer))

    def read_calls(self, scan: Scanner, out: Output) -> Steps[None]:
        dialects = {each.opener: each for each in (*self.family, self)}
        dialect = dialects[(yield from scan.expect(*dialects))]
        while (yield from dialect.next_marker(scan)) == dialect.call_opener:
            yield from dialect.read_call(scan, out)

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (self.call_opener + self.write_call(call, n) for n, call in enumerate(calls))
        return self.gap.join([self.opener, *written, self.closer])

    def calls_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        call = rules.either(self.call_rule(rules, tool) for tool in tools)
        calls = f"({rules.literal(self.gap + self.call_opener)} {call}){'+' if many else ''}"
        return f"{calls} {rules.literal(self.gap + self.closer)}"


class TaggedSection(Section):
    def __init__(self, opener: str, closer: str, tags: Tags) -> None:
        self.opener, self.closer, self._tags = opener, closer, tags
        self.call_opener, self.gap = tags.call, tags.gap
        self.inner = (*self.inner, tags.call, tags.key, tags.value_end, tags.call_end, tags.tag_end)

    def read_call(self, scan: Scanner, out: Output) -> Steps[None]:
        return self._tags.read_call(scan, out)

    def write_call(self, call: ToolCall, number: int) -> str:
        return self._tags.write_call(call, number)

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        return self._tags.call_rule(rules, tool)


def family(*dialects: Section) -> Section:
    """The first that a template shows is its dialect. The last is the one without a template."""
    inner = tuple(text for each in dialects for text in (each.closer, *each.inner))
    for each in dialects:
        each.family, each.inner = dialects, inner
        each.other_openers = tuple(
            other.opener for other in dialects if other.opener != each.opener
        )
    return dialects[-1]
