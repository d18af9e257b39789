"""`<function_calls>name(key=value)</function_calls>`, with a line for each call: OLMo 3."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from qiln.chat import pythonic
from qiln.chat.output import Output
from qiln.chat.reply import ToolCall
from qiln.chat.scanner import SPACE, Scanner, Steps
from qiln.chat.syntax import Syntax
from qiln.chat.tools import Tool

if TYPE_CHECKING:
    from qiln.chat.rules import Rules


class Olmo(Syntax):
    name = "olmo3"
    opener, closer = "<function_calls>", "</function_calls>"

    def read_calls(self, scan: Scanner, out: Output) -> Steps[None]:
        yield from scan.take(self.opener)
        while True:
            yield from pythonic.read_call(scan, out)
            yield from scan.run(SPACE)
            if (yield from scan.peek()) in ("<", ""):
                return (yield from scan.close(self.closer))

    def write(self, calls: Sequence[ToolCall]) -> str:
        return self.opener + "\n".join(map(pythonic.write_call, calls)) + self.closer

    def calls_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        call = rules.either(pythonic.call_rule(rules, tool) for tool in tools)
        calls = rules.listed(call, many, rules.literal("\n"))
        return f"{calls} {rules.literal(self.closer)}"


SYNTAX = Olmo()
