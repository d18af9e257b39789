"""`<|tool_call_start|>[name(key=value)]<|tool_call_end|>`: LFM2 and LFM2.5."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from qiln.chat import pythonic
from qiln.chat.output import Output
from qiln.chat.reply import ToolCall
from qiln.chat.scanner import Scanner, Steps
from qiln.chat.syntax import Syntax
from qiln.chat.tools import Tool

if TYPE_CHECKING:
    from qiln.chat.rules import Rules


class Lfm(Syntax):
    name = "lfm2"
    # Some of its templates list tools, but write no calls.
    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"

    def read_calls(self, scan: Scanner, out: Output) -> Steps[None]:
        yield from scan.take(self.opener)
        yield from pythonic.read_list(scan, out)
        yield from scan.close(self.closer)

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"{self.opener}[{', '.join(map(pythonic.write_call, calls))}]{self.closer}"

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        return pythonic.call_rule(rules, tool)


SYNTAX = Lfm()
