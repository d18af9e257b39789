"""From OpenAI's messages and tools to a prompt, through the model's chat template."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from qiln.checkpoint.tokenizer import Tokenizer
from qiln.errors import QilnError, RequestError
from qiln.serve.protocol import JsonObject, Message, Tool, ToolCall
from qiln.serve.tools import CLOSING_TAG, OPENING_TAG

_NOT_VARIABLES = ("self", "messages", "tools")
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\nTo call one, write its name and arguments as JSON:\n"
    f'{OPENING_TAG}\n{{{{"name": "the name", "arguments": {{{{"parameter": "value"}}}}}}}}\n'
    f"{CLOSING_TAG}"
)


class Conversations:
    """Where a template would drop tools or calls in silence, they are written into the messages."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer

    def encode(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: JsonObject
    ) -> list[int]:
        if self._tokenizer is None or not self._tokenizer.has_chat_template:
            raise RequestError("This model has no chat template. Use /v1/completions.")
        for name in variables:
            if name in _NOT_VARIABLES or name not in self._template_words:
                raise RequestError(f"{name!r} is not a variable of this model's chat template.")
        turns = [_turn(message) for message in messages]
        described = [tool.model_dump(exclude_unset=True) for tool in tools]
        if any(m.tool_calls or m.role == "tool" for m in messages) and not self._writes_calls:
            turns = [_calls_as_text(turn) for turn in turns]
        if described and not self._writes_tools:
            turns, described = _tools_as_text(turns, described), []
        return self._tokenizer.encode_chat(turns, described or None, **variables)

    @cached_property
    def _template_words(self) -> set[str]:
        assert self._tokenizer is not None
        return set(re.findall(r"\w+", " ".join(self._tokenizer.templates.values())))

    @cached_property
    def _writes_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        function = {"name": "probe_name", "description": "A probe.", "parameters": parameters}
        return self._shows_probe([], [{"type": "function", "function": function}])

    @cached_property
    def _writes_calls(self) -> bool:
        function = {"name": "probe_name", "arguments": {"x": 1}}
        call = {"id": "123456789", "type": "function", "function": function}
        return self._shows_probe(
            [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": "1", "tool_call_id": call["id"]},
            ],
            None,
        )

    def _shows_probe(self, turns: list[JsonObject], tools: list[JsonObject] | None) -> bool:
        assert self._tokenizer is not None
        try:
            text = self._tokenizer.render_chat([{"role": "user", "content": "Hi"}, *turns], tools)
        except QilnError:
            return False
        return "probe_name" in text


def _turn(message: Message) -> JsonObject:
    turn = message.model_dump(
        include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True
    )
    turn["role"] = "system" if message.role == "developer" else message.role
    content = message.content
    turn["content"] = content if isinstance(content, str) else "\n".join(p.text for p in content)
    if message.tool_calls:
        turn["tool_calls"] = [_call(call) for call in message.tool_calls]
    return turn


def _call(call: ToolCall) -> JsonObject:
    """Templates take the arguments as an object, where OpenAI has them as a string."""
    try:
        arguments = json.loads(call.function.arguments or "{}")
        _json(arguments).encode()
    except (ValueError, RecursionError):
        raise RequestError(f"The arguments of tool call {call.id!r} are not valid JSON.") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _calls_as_text(turn: JsonObject) -> JsonObject:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    calls = turn.pop("tool_calls", ())
    lines = [f"{OPENING_TAG}\n{_json(call['function'])}\n{CLOSING_TAG}" for call in calls]
    return {**turn, "content": "\n".join(filter(None, [turn["content"], *lines]))}


def _tools_as_text(turns: list[JsonObject], tools: list[JsonObject]) -> list[JsonObject]:
    text = _TOOL_INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    if turns[0]["role"] == "system":
        return [{**turns[0], "content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
