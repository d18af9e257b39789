"""Reads tool calls back from a model's text."""

import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

JsonObject = dict[str, Any]

OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"
_CALL_START = re.compile(rf"{OPENING_TAG}\s*")
_CALL_END = re.compile(rf"\s*(?:{CLOSING_TAG}|\Z)\s*")  # models often stop short of the tag


@dataclass(frozen=True)
class ToolPlan:
    names: Collection[str]  # of the functions that the reply may call
    schema: JsonObject | None  # what the reply is held to
    tagged: bool  # calls come in tags amid free text; else the whole reply is JSON
    single: bool = False


class CallReader:
    """Passes text on until a call may have begun, then holds the rest until the reply ends."""

    def __init__(self, plan: ToolPlan) -> None:
        self._plan = plan
        self._held = ""
        self._holding = not plan.tagged

    def feed(self, text: str) -> str:
        """Returns the text that is now known to be no part of a call."""
        if not self._plan.names:
            return text
        self._held += text
        if self._holding:
            return ""
        end = self._held.find(OPENING_TAG)
        self._holding = end >= 0
        if not self._holding:
            end = self._held.rfind("<")
            if end < 0 or not OPENING_TAG.startswith(self._held[end:]):
                end = len(self._held)
        free = self._held[:end].rstrip()  # white space before a call belongs to the call
        self._held = self._held[len(free) :]
        return free

    def finish(self) -> tuple[str, list[JsonObject]]:
        """The remaining text, and the calls. Whatever is not a sound call stays text."""
        held = self._held
        if not self._plan.tagged:
            found, end = self._read_calls(held, 0)
            return ("", found) if found and end == len(held) else (held, [])
        text, calls, position = "", [], 0
        for start in _CALL_START.finditer(held):
            if start.start() < position:
                continue
            found, end = self._read_calls(held, start.end())
            if found and (closing := _CALL_END.match(held, end)):
                text += held[position : start.start()].rstrip()
                calls += found
                position = closing.end()
        return text + held[position:], calls[:1] if self._plan.single else calls

    def _read_calls(self, text: str, start: int) -> tuple[list[JsonObject], int]:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            return [
                self._call(item) for item in (value if isinstance(value, list) else [value])
            ], end
        except (ValueError, RecursionError):
            return [], start

    def _call(self, item: Any) -> JsonObject:
        if not isinstance(item, dict) or not item.keys() <= {"name", "arguments"}:
            raise ValueError("not a call")
        name, arguments = item.get("name"), item.get("arguments", {} if self._plan.tagged else None)
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (isinstance(name, str) and name in self._plan.names and isinstance(arguments, dict)):
            raise ValueError("not a call")
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        # Mistral's templates take back only ids of nine letters and digits.
        call_id = secrets.token_hex(5)[:9]
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": written}}
