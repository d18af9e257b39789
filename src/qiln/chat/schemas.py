"""Takes JSON schemas apart, for syntaxes whose arguments are not JSON."""

from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

from qiln.chat.reply import JsonObject
from qiln.chat.tools import JSON_TYPES, Tool

PROSE = frozenset({"description", "title", "examples", "default", "$comment", "$schema"})
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_ANY_TYPE = ["string", "number", "boolean", "null", "array", "object"]
_MOST_BRANCHES = 2000
# Keywords that limit a value of the type, and that no rule written here enforces.
_UNENFORCED = {
    "": {"not", "if", "oneOf", "allOf", "anyOf", "$dynamicRef"},
    "array": {"uniqueItems", "contains", "prefixItems", "unevaluatedItems", "additionalItems"},
    "object": {
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
        *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
    },
}


class Unenforceable(Exception):
    """Says which part of a schema no grammar can hold a model to."""


def pass_over(what: str, tool: Tool) -> None:
    if tool.strict:
        raise Unenforceable(f"{what} is not supported in this model's syntax")


def check_keywords(schema: JsonObject, kind: str, tool: Tool) -> None:
    for keyword in sorted(schema.keys() & _UNENFORCED[kind]):
        if keyword != "uniqueItems" or schema[keyword]:
            pass_over(keyword, tool)


def without(schema: Any, keywords: Collection[str], root: str = "#") -> Any:
    """A copy that lacks these keywords at any depth, and whose references start from `root`."""
    if isinstance(schema, list):
        return [without(item, keywords, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            value = {name: without(item, keywords, root) for name, item in value.items()}
        elif key == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            value = root + value[1:]
        elif key not in ("const", "enum"):
            value = without(value, keywords, root)
        if key not in keywords:
            kept[key] = value
    return kept


def branches(schema: Any, tool: Tool) -> list[JsonObject]:
    """Alternatives that together make up the schema. Each is a `const`, or has a single `type`."""
    return list(_branches(schema, tool, count()))


def _branches(schema: Any, tool: Tool, steps: Iterator[int]) -> Iterator[JsonObject]:
    if next(steps) > _MOST_BRANCHES:
        raise Unenforceable("the schema has too many alternatives")
    if schema is False:
        return
    rest = dict(schema) if isinstance(schema, dict) else {}
    if "$ref" in rest:
        options = [tool.resolve(reference := rest.pop("$ref"))]
        if options == [None]:
            raise Unenforceable(f"$ref {reference!r} points at nothing")
    elif "anyOf" in rest or len(rest.get("allOf", ())) == 1:
        options = rest.pop("anyOf" if "anyOf" in rest else "allOf")
    elif "oneOf" in rest:
        pass_over("oneOf", tool)
        options = rest.pop("oneOf")
    else:
        yield from _by_type(rest, tool)
        return
    for option in options:
        own = option if isinstance(option, dict) else {}
        for keyword in own.keys() & rest.keys() - {"$defs", "definitions"}:
            if own[keyword] != rest[keyword]:
                pass_over(f"{keyword} both beside and within an alternative", tool)
        yield from _branches(option is not False and {**rest, **own}, tool, steps)


def _by_type(schema: JsonObject, tool: Tool) -> list[JsonObject]:
    check_keywords(schema, "", tool)
    types = schema.get("type", _ANY_TYPE)
    types = [types] if isinstance(types, str) else types
    if "const" not in schema and "enum" not in schema:
        return [{**schema, "type": name} for name in types]
    types = [*types, "integer"] if "number" in types else types
    values = [schema["const"]] if "const" in schema else schema["enum"]
    return [{"const": value} for value in values if JSON_TYPES[type(value)] in types]
