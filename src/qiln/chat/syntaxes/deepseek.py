"""DeepSeek V3 and R1 write a name and fenced JSON, V3.1 plain JSON, and later ones DSML."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from qiln.chat.output import Output
from qiln.chat.reply import ToolCall
from qiln.chat.scanner import SPACE, Scanner, Steps
from qiln.chat.sections import Section, TaggedSection, family
from qiln.chat.tagged import Tags
from qiln.chat.tools import Tool
from qiln.chat.values import read_json, to_json

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_NAME = re.compile(r"[^\s<]*")
_FENCE = "```"
_DSML = "\uff5cDSML\uff5c"


def _marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_SEPARATOR, _END = _marker("tool sep"), _marker("tool call end")


class Json(Section):
    name = "deepseek"
    opener, closer = _marker("tool calls begin"), _marker("tool calls end")
    call_opener = _marker("tool call begin")
    inner: tuple[str, ...] = (call_opener, _SEPARATOR, _END)

    def read_call(self, scan: Scanner, out: Output) -> Steps[None]:
        name = yield from scan.word(_NAME)
        yield from scan.expect(_SEPARATOR)
        yield from scan.run(SPACE)
        if fenced := name == "function" and (yield from scan.peek()) != "{":
            name = yield from scan.word(_NAME)
            yield from scan.expect(f"{_FENCE}json")
        out.begin_call(name)
        yield from read_json(scan, out.arguments)
        out.end_call()
        if fenced:
            yield from scan.close(_FENCE)
        yield from scan.close(_END)

    def write_call(self, call: ToolCall, number: int) -> str:
        return to_json(call.arguments).join(self._around(call.name))

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        before, after = map(rules.literal, self._around(tool.name))
        return f"{before} {rules.json(tool.parameters, tool)} {after} GAP?"

    def _around(self, name: str) -> tuple[str, str]:
        return name + _SEPARATOR, _END


class FencedJson(Json):
    def is_shown_by(self, template: str) -> bool:
        return self.opener in template and _FENCE in template

    def _around(self, name: str) -> tuple[str, str]:
        return f"function{_SEPARATOR}{name}\n{_FENCE}json\n", f"\n{_FENCE}{_END}"


class Dsml(TaggedSection):
    name = "deepseek"

    def __init__(self, section: str, space: str = "") -> None:
        opening, closing = f"<{_DSML}{space}", f"</{_DSML}{space}"
        tags = Tags(
            f'{opening}invoke name="',
            f'{opening}parameter name="',
            f"{closing}parameter>",
            f"{closing}invoke>",
            typed=lambda kind: f' string="{to_json(kind == "string")}"',
        )
        super().__init__(f"{opening}{section}>", f"{closing}{section}>", tags)

    def is_shown_by(self, template: str) -> bool:
        """Templates keep the marker in a variable."""
        return _DSML in template and self.opener.partition(_DSML)[2] in template

    def required_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        return f"GAP? GAP? {super().required_rule(rules, tools, many)}"


SYNTAX = family(
    Dsml("function_calls"), Dsml("tool_calls"), Dsml("calls", " "), FencedJson(), Json()
)
