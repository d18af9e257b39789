"""`[TOOL_CALLS]NAME[ARGS]{...}`, and the older `[TOOL_CALLS][{"name": ..., "arguments": ...}]`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from qiln.chat.json_calls import read_json_calls
from qiln.chat.output import Output
from qiln.chat.reply import Reasoning, ToolCall
from qiln.chat.scanner import SPACE, Scanner, Steps
from qiln.chat.syntax import THINK, Syntax
from qiln.chat.tools import Tool
from qiln.chat.values import NAME, read_json, to_json

if TYPE_CHECKING:
    from qiln.chat.rules import Rules


class Mistral(Syntax):
    name = "mistral"
    opener = "[TOOL_CALLS]"
    inner = ("[ARGS]", "[CALL_ID]")
    reasonings = (Reasoning("[THINK]", "[/THINK]"), THINK)
    trims = False

    def read_calls(self, scan: Scanner, out: Output) -> Steps[None]:
        yield from scan.take(self.opener)
        yield from scan.run(SPACE)
        if (yield from scan.sees("[", "{")):
            return (yield from read_json_calls(scan, out))
        name = yield from scan.word(NAME)
        if (yield from scan.take("[CALL_ID]")):
            yield from scan.word(NAME)
        if not (yield from scan.sees("{")):
            yield from scan.expect("[ARGS]")
        out.begin_call(name)
        yield from read_json(scan, out.arguments)
        out.end_call()

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "".join(f"{self.opener}{c.name}[ARGS]{to_json(c.arguments)}" for c in calls)

    def _forms(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> tuple[str, str]:
        """A model chooses the one that it was trained on."""
        marks = f"({rules.literal('[CALL_ID]')} /[0-9A-Za-z]{{9}}/)? {rules.literal('[ARGS]')}"
        calls = (f"{rules.literal(t.name)} {marks} {rules.json(t.parameters, t)}" for t in tools)
        return rules.either(calls), f"GAP? {super().calls_rule(rules, tools, many)}"

    def calls_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        return rules.either(self._forms(rules, tools, many))

    def required_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        opener, (named, listed) = rules.literal(self.opener), self._forms(rules, tools, many)
        return rules.either([f"({opener} {named}){'+' if many else ''}", f"{opener} {listed}"])


SYNTAX = Mistral()
