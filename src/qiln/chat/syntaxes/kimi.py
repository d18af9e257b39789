"""Kimi K2 writes `functions.NAME:INDEX` and JSON. K3 writes all of a reply in nested tags."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from qiln.chat.output import Output
from qiln.chat.reply import Reasoning, ToolCall
from qiln.chat.scanner import Scanner, Steps
from qiln.chat.sections import Section, TaggedSection, family
from qiln.chat.syntax import THINK, Expectation
from qiln.chat.tagged import Tags
from qiln.chat.tools import Tool
from qiln.chat.values import read_json, to_json

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_ID = re.compile(r"[^\s<]*")
_INDEX = re.compile(r":[0-9]+$")
_ARGUMENTS, _END = "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_OPEN, _CLOSE, _SEP = "<|open|>", "<|close|>", "<|sep|>"


def _element(name: str) -> tuple[str, str]:
    return _OPEN + name + _SEP, _CLOSE + name + _SEP


_ANSWER, _ANSWER_END = _element("response")
_MESSAGE_END = _element("message")[1]
_K3_THINK = Reasoning(*_element("think"), resume=_ANSWER)


class Kimi(Section):
    name = "kimi"
    ignored = (_ANSWER, _ANSWER_END, _MESSAGE_END)
    trims = False

    def read(self, scan: Scanner, out: Output, expected: Expectation) -> Steps[None]:
        if expected.opened and (yield from scan.sees(_ANSWER)):  # it skips its reasoning
            out.thinking, expected = None, replace(expected, opened=None)
        yield from super().read(scan, out, expected)

    def _read_answer(self, scan: Scanner, out: Output, expected: Expectation) -> Steps[None]:
        yield from scan.take(_ANSWER)
        yield from scan.take(_ANSWER_END)
        yield from super()._read_answer(scan, out, expected)


class K2(Kimi):
    opener, closer = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_opener = "<|tool_call_begin|>"
    inner: tuple[str, ...] = (call_opener, _ARGUMENTS, _END)
    reasonings = (THINK, _K3_THINK)

    def next_marker(self, scan: Scanner) -> Steps[str]:
        """The model sometimes mutters between its markers."""
        yield from scan.until((self.call_opener, self.closer), lambda text: None)
        return (yield from super().next_marker(scan))

    def read_call(self, scan: Scanner, out: Output) -> Steps[None]:
        name = _INDEX.sub("", (yield from scan.word(_ID))).removeprefix("functions.")
        yield from scan.expect(_ARGUMENTS)
        out.begin_call(name)
        yield from read_json(scan, out.arguments)
        out.end_call()
        yield from scan.close(_END)

    def write_call(self, call: ToolCall, number: int) -> str:
        return f"functions.{call.name}:{number}{_ARGUMENTS}{to_json(call.arguments)}{_END}"

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        named = f"{rules.literal(f'functions.{tool.name}:')} /[0-9]{{1,4}}/"
        arguments = f"{rules.literal(_ARGUMENTS)} {rules.json(tool.parameters, tool)}"
        return f"{named} {arguments} {rules.literal(_END)}"


class K3(Kimi, TaggedSection):
    reasonings = (_K3_THINK, THINK)

    def is_shown_by(self, template: str) -> bool:
        return _OPEN in template

    def write(self, calls: Sequence[ToolCall]) -> str:
        return _ANSWER_END + super().write(calls)

    def required_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        return f"{rules.literal(_ANSWER_END)} {super().required_rule(rules, tools, many)}"

    def free_rule(self, rules: "Rules", tools: Sequence[Tool]) -> str:
        calls, end = super().required_rule(rules, tools, True), rules.literal(_MESSAGE_END)
        return f"TEXT | {rules.through(_ANSWER_END)} ({calls})? ({end})?"


_K3_TAGS = Tags(
    f'{_OPEN}call tool="',
    f'{_OPEN}argument key="',
    _element("argument")[1],
    _element("call")[1],
    tag_end=_SEP,
    gap="",
    typed=lambda kind: f' type="{kind}"',
    numbered=True,
    escapes=True,
)
SYNTAX = family(K3(*_element("tools"), _K3_TAGS), K2())
