"""Tools, as OpenAI describes them, and which of them a reply may call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any
from urllib.parse import unquote

from qiln.chat.reply import JsonObject
from qiln.errors import RequestError
from qiln.record import Record

JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


@dataclass(frozen=True, eq=False, repr=False)
class Tool(Record):
    name: str
    parameters: JsonObject  # a JSON schema
    strict: bool = False

    def resolve(self, reference: object) -> Any:
        """What a `$ref` points at within the parameters, or None."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        found: Any = self.parameters
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, list):
                found = {str(place): item for place, item in enumerate(found)}
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def types_of(self, parameter: str) -> set[str]:
        """The JSON types that a parameter may have; empty if its schema does not say."""
        types: set[str] = set()
        seen: set[int] = set()
        pending: list[tuple[Any, bool]] = [(self.parameters, True)]
        while pending:
            schema, is_root = pending.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            branches = [self.resolve(schema.get("$ref"))]
            branches += [b for key in ("anyOf", "oneOf", "allOf") for b in _list(schema.get(key))]
            pending += [(branch, is_root) for branch in branches]
            if not is_root:
                types.update(name for name in _list(schema.get("type")) if isinstance(name, str))
                values = [schema["const"]] if "const" in schema else _list(schema.get("enum"))
                types.update(JSON_TYPES.get(type(value), "") for value in values)
            elif isinstance(listed := schema.get("properties"), dict):
                pending.append((listed.get(parameter, schema.get("additionalProperties")), False))
            else:
                pending.append((schema.get("additionalProperties"), False))
        return types | {"integer"} if "number" in types else types


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def read_tools(described: Sequence[Any]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for entry in described:
        function = entry.get("function", entry) if isinstance(entry, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if function is None or not isinstance(name, str) or not name:
            raise RequestError(
                "a tool is {'type': 'function', 'function': {'name', 'parameters', ...}}, "
                f"not {brief(entry)}"
            )
        parameters = function.get("parameters") or {"additionalProperties": False}
        if not isinstance(parameters, Mapping):
            raise RequestError(f"the parameters of tool {name!r} must be a JSON schema")
        if name in tools:
            raise RequestError(f"two tools have the same name, {name!r}; rename one")
        tools[name] = Tool(name, {"type": "object", **parameters}, bool(function.get("strict")))
    return tools


def choose_tools(tools: dict[str, Tool], choice: Any) -> tuple[dict[str, Tool], str]:
    """The tools that may be called, and the mode: none, auto, required or named."""
    names: list[Any] = list(tools)
    try:
        if isinstance(choice, str):
            mode = choice
        elif choice["type"] == "allowed_tools":
            mode = choice["allowed_tools"]["mode"]
            names = [tool["function"]["name"] for tool in choice["allowed_tools"]["tools"]]
        else:
            mode, names = "required", [choice["function"]["name"]]
        known = mode in ("none", "auto", "required")
        missing = [name for name in names if name not in tools]
    except (KeyError, TypeError):
        known, missing = False, []
    if not known:
        raise RequestError(
            "tool_choice is 'none', 'auto', 'required' or "
            f"{{'type': 'function', 'function': {{'name': ...}}}}, not {brief(choice)}"
        )
    if missing or (mode == "required" and not names):
        raise RequestError("tool_choice asks for a tool that is not in tools")
    if not isinstance(choice, str) and choice["type"] != "allowed_tools":
        mode = "named"
    return ({} if mode == "none" else {name: tools[name] for name in names}), mode
