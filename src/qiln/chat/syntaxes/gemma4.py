"""`<|tool_call>call:NAME{key:<|"|>text<|"|>,other:1}<tool_call|>`. Strings have no escapes."""

import re
from typing import TYPE_CHECKING, Any

from qiln.chat.output import Output
from qiln.chat.reply import Reasoning, ToolCall
from qiln.chat.scanner import Malformed, Scanner, Sink, Steps
from qiln.chat.syntax import OneCallEach
from qiln.chat.tools import Tool
from qiln.chat.values import NAME, Notation, escaping, read_json, to_json

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_KEY = re.compile(r"[^:,{}<]*")


class Gemma(OneCallEach, Notation):
    name = "gemma4"
    opener, closer = "<|tool_call>", "<tool_call|>"
    quote = '<|"|>'
    inner: tuple[str, ...] = (quote,)
    ends: tuple[str, ...] = ("<|tool_response>",)
    reasonings = (Reasoning("<|channel>thought", "<channel|>"),)
    separator, trims = "", False

    def read_calls(self, scan: Scanner, out: Output) -> Steps[None]:
        yield from scan.take(self.opener)
        yield from scan.expect("call:")
        name = yield from scan.word(NAME)
        yield from scan.expect("{")
        out.begin_call(name)
        yield from self.items(scan, out.arguments, "}", ":")
        out.end_call()
        yield from scan.close(self.closer)

    def string(self, scan: Scanner, sink: Sink) -> Steps[bool]:
        if (yield from scan.sees('"')):
            yield from read_json(scan, sink)
            return True
        if not (yield from scan.take(self.quote)):
            return False
        sink('"')
        yield from scan.until((self.quote,), escaping(sink))
        yield from scan.expect(self.quote)
        sink('"')
        return True

    def key(self, scan: Scanner, sink: Sink) -> Steps[None]:
        sink(to_json((yield from scan.word(_KEY)).strip()))

    def scalar(self, text: str) -> Any:
        try:
            return super().scalar(text)
        except Malformed:
            if not text.strip():
                raise
            return text.strip()

    def write_call(self, call: ToolCall) -> str:
        return f"call:{call.name}{self._written(call.arguments)}"

    def _written(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{k}:{self._written(value[k])}" for k in sorted(value)) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._written, value))}]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else to_json(value)

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        quote = rules.literal(self.quote)

        def member(key: str, schema: Any) -> str:
            return f'{key} ":" {value(schema)}'

        def other(schema: dict[str, Any]) -> str:
            if "const" in schema:
                return rules.literal(self._written(schema["const"]))
            if schema["type"] == "object":  # templates sort the keys, so models do
                return f'"{{" {rules.members(schema, tool, member, "COMMA", sort=True)} "}}"'
            if schema["type"] == "array":
                return f'"[" {rules.items(schema, tool, value)} "]"'
            return rules.json(schema, tool)

        def value(schema: Any) -> str:
            def body() -> str:
                texts, others = rules.split_text(schema, tool, self.quote, (self.quote,))
                return rules.either([*(f"{quote} {text}" for text in texts), *map(other, others)])

            return rules.once((tool.name, to_json(schema)), body)

        arguments = rules.members(tool.parameters, tool, member, "COMMA", sort=True)
        return f'{rules.literal(f"call:{tool.name}{{")} {arguments} "}}"'


SYNTAX = Gemma()
