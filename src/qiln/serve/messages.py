"""OpenAI's messages, in the form that chat templates take."""

import json

from qiln.errors import RequestError
from qiln.serve.protocol import JsonObject, Message, ToolCall


def plain_message(message: Message) -> JsonObject:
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
        json.dumps(arguments, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise RequestError(f"The arguments of tool call {call.id!r} are not valid JSON.") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
