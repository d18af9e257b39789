"""From a response's items to a conversation."""

import json
import re
from collections.abc import Iterable, Iterator

from qiln.serve.bodies import JsonObject, tool_call
from qiln.serve.content import joined
from qiln.serve.errors import ApiError
from qiln.serve.responses.bodies import Item
from qiln.serve.responses.store import Store
from qiln.serve.responses.tools import function_name

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]{24}")  # it holds its response's


def resolved(items: Iterable[Item], store: Store) -> Iterator[Item]:
    """Each reference becomes the stored item that it names."""
    outputs: dict[str, dict[str, JsonObject]] = {}
    for item in items:
        if item.type != "item_reference":
            yield item
            continue
        match = _ITEM_ID.fullmatch(item.id)
        if (owner := match[1] if match else "") and owner not in outputs:
            response = json.loads(store.get(f"resp_{owner}", param="input").response)
            outputs[owner] = {each["id"]: each for each in response["output"]}
        # An item goes once, so that a small request cannot stand for a vast conversation.
        if (found := outputs.get(owner, {}).pop(item.id, None)) is None:
            message = f"No item {item.id!r} is stored, or it is named twice. Send the item itself."
            raise ApiError(404, message, param="input")
        yield Item.model_validate(found)


def messages_of(items: Iterable[Item]) -> list[JsonObject]:
    """Reasoning, text and calls in a row are one turn of the assistant's."""
    messages: list[JsonObject] = []
    for item in items:
        if item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
        elif item.type in ("message", "agent_message") and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
        elif item.type in ("message", "reasoning", "function_call", "custom_tool_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to(messages[-1], item)
    return messages


def _add_to(turn: JsonObject, item: Item) -> None:
    if item.type.endswith("_call"):
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        call = tool_call(item.call_id, function_name(item.namespace, item.name), arguments)
        turn.setdefault("tool_calls", []).append(call)
    elif text := item.content or item.summary:
        key = "content" if item.type == "message" else "reasoning_content"
        if item.type != "message" and not isinstance(text, str):
            raise ApiError(400, "Reasoning takes no picture.", param="input")
        turn[key] = joined([turn[key], text]) if turn.get(key) else text
