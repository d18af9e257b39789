"""A reply is a series of messages: `to=self` is reasoning, `to=user` the answer, and others calls.

A call is `<atem:function_calls><atem:invoke name="NAME"><atem:parameter name="KEY">value...`.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from qiln.chat.output import Output
from qiln.chat.reply import Reasoning, ToolCall
from qiln.chat.scanner import Scanner, Steps
from qiln.chat.sections import TaggedSection
from qiln.chat.syntax import Expectation
from qiln.chat.tagged import Tags
from qiln.chat.tools import Tool

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_START, _BODY = "<|start|>assistant", "<|message|>"
_ENDS = ("<|eom|>", "<|eot|>")
_NEXT = _ENDS[0] + _START
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def _header(recipient: str) -> str:
    return f" to={recipient}{_BODY}"


class Muse(TaggedSection):
    name = "muse-glimmer"
    inner: tuple[str, ...] = _ENDS
    ends = _ENDS[1:]
    reasonings = (Reasoning(_header("self"), _ENDS[0], _START),)
    trims = False

    def read(self, scan: Scanner, out: Output, expected: Expectation) -> Steps[None]:
        if expected.opened or not (yield from scan.sees(" to=", "to=", _BODY, _START)):
            yield from self._message(scan, out, "self" if expected.opened else "user")
        while (yield from scan.peek()):
            out.in_markup = True
            pieces: list[str] = []
            marker = yield from scan.until((_BODY, *_ENDS), pieces.append)
            if scan.advance(len(marker)) == _BODY:
                found = _RECIPIENT.search("".join(pieces))
                yield from self._message(scan, out, found[1] if found else "user")

    def _message(self, scan: Scanner, out: Output, recipient: str) -> Steps[None]:
        out.in_markup = False
        if recipient == "self":
            out.thinking = self.reasonings[0]
            yield from scan.until(_ENDS, out.reasoning)
        elif recipient != "user" and out.tools:
            yield from out.attempt(self.read_calls(scan, out))
        yield from scan.until(_ENDS, out.content)
        if (yield from scan.take(*_ENDS)):
            if out.thinking:
                out.reasoning("\n")
            out.thinking, out.in_markup = None, True

    def write(self, calls: Sequence[ToolCall]) -> str:
        section = super().write
        return _NEXT.join(_header(call.name) + section([call]) for call in calls)

    def required_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        section = super().required_rule
        calls = (f"{rules.literal(_header(t.name))} {section(rules, [t], False)}" for t in tools)
        return rules.listed(rules.either(calls), many, rules.literal(_NEXT))

    def free_rule(self, rules: "Rules", tools: Sequence[Tool]) -> str:
        preamble = self.answer_rule(rules, f"{rules.through(_ENDS[0])} {rules.literal(_START)}")
        answer = self.answer_rule(rules, rules.text_without(_ENDS))
        return f"({preamble})? {rules.either([self.required_rule(rules, tools, True), answer])}"

    def answer_rule(self, rules: "Rules", answer: str) -> str:
        return f"{rules.literal(_header('user'))} {answer}"


SYNTAX = Muse(
    "<atem:function_calls>",
    "</atem:function_calls>",
    Tags('<atem:invoke name="', '<atem:parameter name="', "</atem:parameter>", "</atem:invoke>"),
)
