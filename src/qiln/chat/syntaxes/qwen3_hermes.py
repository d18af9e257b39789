"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`: Qwen 3, Granite 4, SmolLM3."""

from typing import TYPE_CHECKING

from qiln.chat.reply import ToolCall
from qiln.chat.syntax import OneCallEach, json_call
from qiln.chat.tools import Tool

if TYPE_CHECKING:
    from qiln.chat.rules import Rules


class Hermes(OneCallEach):
    name = "qwen3-hermes"
    opener, closer = "<tool_call>", "</tool_call>"

    def write_call(self, call: ToolCall) -> str:
        return f"\n{json_call(call)}\n"

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        return f"GAP? {rules.json_call(tool)} GAP?"


SYNTAX = Hermes()
