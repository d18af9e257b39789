"""Harmony: a reply is a series of messages, each with a header that gives its channel.

`<|channel|>commentary to=functions.NAME<|message|>{...}` is a call, `analysis` is reasoning.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from qiln.chat.output import Output
from qiln.chat.reply import Reasoning, ToolCall
from qiln.chat.scanner import Scanner, Steps
from qiln.chat.syntax import Expectation, Syntax
from qiln.chat.tools import Tool
from qiln.chat.values import read_json, to_json

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_START, _BODY = "<|start|>assistant", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class Harmony(Syntax):
    name = "gpt-oss"
    opener = "<|channel|>commentary to=functions."
    inner = ("<|constrain|>", *_ENDS)
    ends = _ENDS[1:]
    reasonings = (Reasoning(f"<|channel|>analysis{_BODY}", "<|end|>", _START),)
    trims = False

    def read(self, scan: Scanner, out: Output, expected: Expectation) -> Steps[None]:
        if expected.opened:
            yield from self._message(scan, out, "<|channel|>analysis")
        elif not (yield from scan.sees("<|channel|>", " to=", "<|start|>")):
            yield from self._message(scan, out, "")  # the prompt ended within a message
        while (yield from scan.peek()):
            pieces: list[str] = []
            marker = yield from scan.until((_BODY, *_ENDS), pieces.append)
            scan.advance(len(marker))
            header = "".join(pieces)
            if marker == _BODY:
                yield from self._message(scan, out, header)
            elif (text := header.partition("<|channel|>final ")[2]) and "<|" not in text:
                out.content(text)  # the model forgot to end its header

    def _message(self, scan: Scanner, out: Output, header: str) -> Steps[None]:
        channels, found = _CHANNEL.findall(header), _RECIPIENT.search(header)
        recipient = found[1] if found else "assistant"
        name, out.in_markup = recipient.removeprefix("functions."), False
        if name in out.tools:
            yield from out.attempt(_call(scan, out, name))
        elif name == recipient != "assistant":  # a built-in tool, which nobody here runs
            yield from scan.until(_ENDS, lambda text: None)
        elif not found or name == "assistant":
            out.thinking = self.reasonings[0] if channels[-1:] == ["analysis"] else None
        if out.thinking:
            yield from scan.until(_ENDS[:1], out.reasoning)
        yield from scan.until(_ENDS, out.content)
        if (yield from scan.take(*_ENDS)):
            if out.thinking:
                out.reasoning("\n")
            out.thinking, out.in_markup = None, True

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"<|call|>{_START}".join(
            f"{self.opener}{call.name} <|constrain|>json{_BODY}{to_json(call.arguments)}"
            for call in calls
        )

    def required_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        """Always one call, since its end marker ends the reply."""
        body = rules.literal(f" <|constrain|>json{_BODY}")
        calls = (f"{rules.literal(t.name)} {body} {rules.json(t.parameters, t)}" for t in tools)
        return f"{rules.literal(self.opener)} {rules.either(calls)}"

    def free_rule(self, rules: "Rules", tools: Sequence[Tool]) -> str:
        preamble = f"{rules.literal(f'<|channel|>commentary{_BODY}')} {rules.through('<|end|>')}"
        answer = self.answer_rule(rules, rules.text_without(_ENDS))
        last = rules.either([self.required_rule(rules, tools, False), answer])
        return f"({preamble} {rules.literal(_START)})? {last}"

    def answer_rule(self, rules: "Rules", answer: str) -> str:
        return f"{rules.literal(f'<|channel|>final{_BODY}')} {answer}"


def _call(scan: Scanner, out: Output, name: str) -> Steps[None]:
    out.begin_call(name)
    yield from read_json(scan, out.arguments)
    out.end_call()


SYNTAX = Harmony()
