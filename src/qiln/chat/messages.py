"""Messages as clients send them, in the form that chat templates take."""

import json
from reprlib import repr as brief
from typing import Any

from qiln.chat.reply import JsonObject
from qiln.errors import RequestError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
TEXT_FIELDS = {**dict.fromkeys(_TEXT_TYPES, "text"), "refusal": "refusal"}


def plain_messages(messages: Any) -> list[JsonObject]:
    """Takes JSON values, and changes them in place."""
    if not isinstance(messages, list) or not messages:
        raise RequestError("a conversation is a list of at least one {'role', 'content'} message")
    return [_plain(message, number) for number, message in enumerate(messages, 1)]


def text_of(content: Any) -> str:
    """A text, or a list of text parts as lines."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"content is a text or a list of text parts, not {brief(content)}")
    return "\n".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind not in TEXT_FIELDS:
        raise RequestError(
            f"a message has a part of type {brief(kind)}; text and pictures are supported"
        )
    text = part.get(TEXT_FIELDS[kind]) if isinstance(kind, str) else part
    if not isinstance(text, str):
        raise RequestError(f"a text part is {{'type': 'text', 'text': ...}}, not {brief(part)}")
    return text


def _plain(message: Any, number: int) -> JsonObject:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {number} has no role, such as 'user' or 'assistant'")
    turn = {key: value for key, value in message.items() if value is not None}
    refusal, calls = turn.pop("refusal", None), turn.pop("tool_calls", None)
    if reasoning := turn.pop("reasoning", None):
        turn.setdefault("reasoning_content", reasoning)
    if not ("content" in turn or refusal or calls or "reasoning_content" in turn):
        raise RequestError(f"message {number} has no content")
    if turn["role"] == "developer":
        turn["role"] = "system"
    content = turn.get("content", "")
    if turn["role"] == "tool" and isinstance(content, dict | int | float):
        content = json.dumps(content, ensure_ascii=False)
    turn["content"] = text_of(content) or text_of(refusal or "")
    if calls:
        turn["tool_calls"] = [_call(call) for call in (calls if type(calls) is list else [calls])]
    return turn


def _call(call: Any) -> JsonObject:
    """Templates take the arguments as an object, where OpenAI has them as a string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise RequestError(f"a tool call has a function's name and arguments, not {brief(call)}")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) and isinstance(text := function["arguments"], str):
        # A stream that was cut short leaves such a call, and its client sends it back.
        arguments = {"invalid_json": text.encode(errors="replace").decode()}
    if not isinstance(arguments, dict):
        raise RequestError(
            f"the arguments of tool call {brief(call.get('id', name))} are not a valid JSON object"
        )
    label = {"id": call["id"]} if "id" in call else {}
    return {**label, "type": "function", "function": {"name": name, "arguments": arguments}}
