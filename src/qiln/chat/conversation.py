"""From messages and tools to a prompt, through the model's chat template."""

import json
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any

from qiln.chat.calls import CLOSING_TAG, OPENING_TAG, JsonObject
from qiln.errors import QilnError, RequestError

if TYPE_CHECKING:
    from qiln.tokenizer.tokenizer import Tokenizer

_NOT_VARIABLES = ("self", "messages", "tools")
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\nTo call one, write its name and arguments as JSON:\n"
    f'{OPENING_TAG}\n{{{{"name": "the name", "arguments": {{{{"parameter": "value"}}}}}}}}\n'
    f"{CLOSING_TAG}"
)


def can_chat(tokenizer: "Tokenizer | None") -> bool:
    return tokenizer is not None and tokenizer.has_chat_template


def templated(prompt: str | list[Any], raw: bool, system: str | None, has_template: bool) -> Any:
    """A text becomes a user's message where the model has a chat template, unless it is raw."""
    if isinstance(prompt, str) and prompt and has_template and not raw:
        prompt = [{"role": "user", "content": prompt}]
    if system is None:
        return prompt
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], dict):
        raise RequestError("--system needs a model with a chat template, and a prompt not raw")
    has_own = prompt[0].get("role") == "system"
    return prompt if has_own else [{"role": "system", "content": system}, *prompt]


class Conversations:
    """Where a template would drop tools or calls in silence, they are written into the messages."""

    def __init__(self, tokenizer: "Tokenizer | None") -> None:
        self._tokenizer = tokenizer

    def encode(
        self, turns: list[JsonObject], tools: list[JsonObject], variables: JsonObject
    ) -> list[int]:
        if self._tokenizer is None or not self._tokenizer.has_chat_template:
            raise RequestError("This model has no chat template. Use /v1/completions.")
        for name in variables:
            if name in _NOT_VARIABLES or name not in self._template_words:
                raise RequestError(f"{name!r} is not a variable of this model's chat template.")
        if any("tool_calls" in t or t["role"] == "tool" for t in turns) and not self._writes_calls:
            turns = [_calls_as_text(turn) for turn in turns]
        if tools and not self._writes_tools:
            turns, tools = _tools_as_text(turns, tools), []
        return self._tokenizer.encode_chat(turns, tools or None, **variables)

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
