"""OpenAI's tools and tool_choice, as the schema that enforces them."""

from collections.abc import Sequence

from qiln.chat.calls import CLOSING_TAG, OPENING_TAG, ToolPlan
from qiln.engine.grammar import BETWEEN_TAGS
from qiln.serve.errors import ApiError
from qiln.serve.protocol import ChatBody, Function, JsonObject, NamedTool


def plan_tools(body: ChatBody, response_schema: JsonObject | None) -> ToolPlan:
    functions = [tool.function for tool in body.tools]
    if len({function.name for function in functions}) < len(functions):
        raise ApiError(400, "Two tools have the same name. Rename one.", param="tools")
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return ToolPlan((), response_schema, tagged=False)
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise ApiError(
            400, "tool_choice asks for a tool that is not in tools.", param="tool_choice"
        )
    names = {function.name for function in functions}
    if choice != "auto":
        schema = _call_schema(functions, enforce_all=True)
        # Only on request: left free to add calls, small models seldom close the list.
        if choice == "required" and body.parallel_tool_calls:
            schema = {"type": "array", "items": schema, "minItems": 1}
        return ToolPlan(names, schema, tagged=False)
    call = _call_schema(functions, enforce_all=False)
    if response_schema is not None:
        either = {"anyOf": [call, _embedded(response_schema, "response")]}
        return ToolPlan(names, either, tagged=False)
    strict = any(function.strict for function in functions)
    return ToolPlan(
        names,
        {**call, BETWEEN_TAGS: [OPENING_TAG, CLOSING_TAG]} if strict else None,
        tagged=True,
        single=body.parallel_tool_calls is False,
    )


def _call_schema(functions: Sequence[Function], *, enforce_all: bool) -> JsonObject:
    def one(place: int, function: Function) -> JsonObject:
        arguments: JsonObject = {"type": "object"}
        if enforce_all or function.strict:
            given = function.parameters or {"additionalProperties": False}
            arguments = _embedded({**arguments, **given}, f"tool{place}")
        return {
            "type": "object",
            "properties": {"name": {"const": function.name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }

    return {"anyOf": [one(place, function) for place, function in enumerate(functions)]}


def _embedded(schema: JsonObject, name: str) -> JsonObject:
    """With an id of its own, a schema's references still start from its own root."""
    return {"$id": f"{name}.json", **schema}
