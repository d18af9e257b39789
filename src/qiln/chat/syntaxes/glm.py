"""`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>value</arg_value></tool_call>`.

Before GLM 4.7, each tag begins a line. Values are bare text, so the tool's schema gives types.
"""

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from qiln.chat.output import Output
from qiln.chat.reply import ToolCall
from qiln.chat.scanner import SPACE, CutShort, Scanner, Sink, Steps
from qiln.chat.syntax import OneCallEach
from qiln.chat.tagged import Arguments, bare, closes_value, value_rules
from qiln.chat.tools import Tool

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_NAME = re.compile(r"[^<\n]*")
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(OneCallEach):
    name = "glm"
    opener, closer = "<tool_call>", "</tool_call>"
    inner = (_KEY, _KEY_END, _VALUE, _VALUE_END)
    ends = ("<|observation|>",)

    def read_calls(self, scan: Scanner, out: Output) -> Steps[None]:
        yield from scan.take(self.opener)
        yield from scan.run(SPACE)
        arguments = Arguments(out, (yield from scan.word(_NAME)).strip())
        closed: list[str] = []  # by a value that lacks its own closer
        while not closed and (yield from scan.expect(_KEY, self.closer)) == _KEY:
            key = yield from scan.word(_NAME)
            yield from scan.expect(_KEY_END)
            yield from scan.expect(_VALUE)
            yield from arguments.read(key.strip(), partial(self._value, scan, closed))
        arguments.end()

    def _value(self, scan: Scanner, closed: list[str], sink: Sink) -> Steps[None]:
        """A value that quotes the call's opener may quote its closer too."""
        followers = {_VALUE_END: (_KEY, self.closer), self.closer: (self.opener,)}
        while marker := (yield from scan.until((*followers, self.opener), sink)):
            if marker == self.opener:
                followers.pop(self.closer, None)
                sink(scan.advance(len(marker)))
            elif (yield from closes_value(scan, marker, followers[marker], sink)):
                if marker == self.closer:
                    closed.append(marker)
                return
        raise CutShort

    def write_call(self, call: ToolCall) -> str:
        pairs = call.arguments.items()
        return call.name + "".join(
            f"{_KEY}{k}{_KEY_END}{_VALUE}{bare(v)}{_VALUE_END}" for k, v in pairs
        )

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        text = rules.literal

        def parameter(key: str, schema: Any) -> str:
            texts, others = value_rules(rules, schema, tool, _VALUE_END)
            value = rules.either([*texts, *others])
            return f"{text(_KEY)} {key} {text(_KEY_END)} GAP? {text(_VALUE)} {value} GAP?"

        return f"{text(tool.name)} GAP? {rules.members(tool.parameters, tool, parameter, '')}"


SYNTAX = Glm()
