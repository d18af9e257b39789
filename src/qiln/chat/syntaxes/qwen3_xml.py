"""`<tool_call><function=NAME><parameter=KEY>value</parameter></function></tool_call>`.

Qwen3-Coder, Qwen3.5, Nemotron 3 and LFM3. Values are bare text, so the tool's schema gives types.
"""

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from qiln.chat.output import Output
from qiln.chat.reply import ToolCall
from qiln.chat.scanner import CutShort, Scanner, Sink, Steps
from qiln.chat.syntax import OneCallEach
from qiln.chat.tagged import Arguments, bare
from qiln.chat.tools import Tool

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_NAME = re.compile(r"[^>\n]*")
_END = "</parameter>"
# Tags within a line are part of a value. Models sometimes forget to close one.
_BLOCK_ENDS = (f"\n{_END}", f"{_END}\n", "\n<parameter=", "\n</function>")


class QwenXml(OneCallEach):
    name = "qwen3-xml"
    opener, closer = "<tool_call>", "</tool_call>"
    other_openers = ("<function=",)
    inner = ("</function>", "<parameter=", _END)

    def read_calls(self, scan: Scanner, out: Output) -> Steps[None]:
        yield from scan.take(self.opener)
        yield from scan.expect("<function=")
        arguments = Arguments(out, (yield from _name(scan)))
        while (yield from scan.expect("<parameter=", "</function>")) == "<parameter=":
            yield from arguments.read((yield from _name(scan)), partial(_value, scan))
        arguments.end()
        yield from scan.close(self.closer)

    def write_call(self, call: ToolCall) -> str:
        parameters = "".join(
            f"<parameter={key}>\n{bare(value)}\n{_END}\n" for key, value in call.arguments.items()
        )
        return f"\n<function={call.name}>\n{parameters}</function>\n"

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        def value(schema: Any) -> str:
            texts: list[str] = []
            others = [schema]
            if rules.may_be_text(schema, tool):
                texts, others = rules.split_text(schema, tool, _BLOCK_ENDS[0], _BLOCK_ENDS)
            ending = rules.literal(_BLOCK_ENDS[0])
            return rules.either([*texts, *(f"{rules.printed(s, tool)} {ending}" for s in others)])

        def parameter(key: str, schema: Any) -> str:
            return f'{rules.literal("<parameter=")} {key} ">\\n" {value(schema)} "\\n"'

        head = rules.literal(f"\n<function={tool.name}>\n")
        tail = rules.literal("</function>\n")
        return f"{head} {rules.members(tool.parameters, tool, parameter, '')} {tail}"


def _name(scan: Scanner) -> Steps[str]:
    name = yield from scan.word(_NAME)
    yield from scan.expect(">")
    return name


def _value(scan: Scanner, sink: Sink) -> Steps[None]:
    is_block = yield from scan.take("\n")
    if (yield from scan.take(_END)):
        return
    end = yield from scan.until(_BLOCK_ENDS if is_block else (f"\n{_END}", _END), sink)
    if not end:
        raise CutShort
    if _END in end:
        scan.advance(len(end))


SYNTAX = QwenXml()
