"""Llama 3's bare `{"name": ..., "parameters": {...}}`, and Llama 4's `[name(key=value)]`."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from qiln.chat import pythonic
from qiln.chat.json_calls import read_json_call
from qiln.chat.output import Output
from qiln.chat.reply import ToolCall
from qiln.chat.scanner import SPACE, Scanner, Steps
from qiln.chat.syntax import Syntax, json_call
from qiln.chat.tools import Tool

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_BETWEEN_CALLS = re.compile(r"[;\s]*")


class Llama(Syntax):
    name = "llama"
    opener, closer = "<|python_tag|>", "<|python_end|>"
    other_openers = ("<|python_start|>",)
    first_openers = ("{", "[")
    ends = ("<|eom_id|>",)
    trims = False

    def read_calls(self, scan: Scanner, out: Output) -> Steps[None]:
        marker = yield from scan.take(self.opener, *self.other_openers)
        yield from scan.run(SPACE)
        if (yield from scan.sees("[")):
            out.withheld_from = len(out.parts)  # until it closes, the list may be plain text
            yield from pythonic.read_list(scan, out)
            return (yield from scan.close(self.closer))
        while True:
            yield from read_json_call(scan, out, marked=bool(marker))
            yield from scan.run(_BETWEEN_CALLS)
            if not (yield from scan.sees("{")):
                return

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(json_call(call, "parameters") for call in calls)

    def required_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        call = rules.either(rules.json_call(tool, "parameters") for tool in tools)
        more = f'("; " {call})*' if many else ""
        return f"({rules.literal(self.opener)})? {call} {more}"

    def free_rule(self, rules: "Rules", tools: Sequence[Tool]) -> str:
        text = rules.text_without((self.opener,), r"/\s*([^{\s](?s:.*))?/")
        return rules.either([self.required_rule(rules, tools, True), text])


SYNTAX = Llama()
