"""The fields of a reply that follows a JSON schema."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from qiln.batch.entry import Entry, FailedResult, Item, must_be_whole
from qiln.batch.records import Outcome
from qiln.engine.results import Result

_KINDS = ("string", "boolean", "integer", "number")


def schema_fields(schema: Any) -> dict[str, str | None]:
    """The names of its properties, each with its type if that is a simple one."""
    return (
        {} if schema is None else _fields(schema if isinstance(schema, str) else json.dumps(schema))
    )


@lru_cache(32)
def _fields(text: str) -> dict[str, str | None]:
    fields: dict[str, str | None] = {}
    # The engine refuses a schema that is not sound, and says why.
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        parts = [root := json.loads(text)]
        for part in parts:  # the loop appends to `parts`
            for name, each in part.get("properties", {}).items():
                kind = each.get("type") if isinstance(each, dict) else None
                fields.setdefault(name, kind if kind in _KINDS else None)
            more = [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ())]
            if "$ref" in part:
                more.append(root)
                for key in part["$ref"].split("/")[1:]:
                    more[-1] = more[-1][key]
            parts += [each for each in more if isinstance(each, dict) and each not in parts]
    return fields


def reply_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Empty unless the record holds a whole JSON object."""
    with suppress(ValueError, RecursionError):
        if "error" not in record and isinstance(reply := _reply(record), dict):
            return reply
    return {}


def require_whole(item: Item, outcome: Outcome) -> Outcome:
    """Turns a reply that cannot fill its columns into a failure, which keeps its text."""
    if not (isinstance(outcome, Result) and isinstance(item, Entry) and must_be_whole(item)):
        return outcome
    if outcome.finish_reason == "length":
        message = "the reply was cut off before its JSON ended; raise --max-tokens or --ctx-len"
        return FailedResult(message, outcome)
    try:
        if not outcome.tool_calls:
            _reply({"content": outcome.content, "text": outcome.text})
    except (ValueError, RecursionError):
        return FailedResult("the reply is not whole JSON; leave out any --stop", outcome)
    return outcome


def _reply(record: dict[str, Any]) -> Any:
    return json.loads(record.get("content") or record.get("text") or "")
