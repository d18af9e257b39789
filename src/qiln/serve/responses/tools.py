"""Every tool of a client's as a function, which is the one kind that models know."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from qiln.chat.reply import ToolCall
from qiln.chat.values import to_json
from qiln.serve.bodies import MAX_TOOLS, JsonObject, function_tool
from qiln.serve.errors import ApiError
from qiln.serve.responses.bodies import Namespace, ResponseBody, Tool

_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input."}},
    "required": ["input"],
    "additionalProperties": False,
}


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


@dataclass(frozen=True)
class OfferedTool:
    tool: Tool
    namespace: str | None = None
    preface: str = ""  # the namespace's description, which its first tool carries

    @property
    def is_custom(self) -> bool:
        return self.tool.type == "custom"

    @property
    def function_name(self) -> str:
        return function_name(self.namespace, self.tool.name)

    def function(self) -> JsonObject:
        tool, grammar = self.tool, ""
        if self.is_custom and (definition := tool.format.definition):
            grammar = f"The input must match this {tool.format.syntax} grammar:\n{definition}"
        description = "\n\n".join(filter(None, (self.preface, tool.description, grammar)))
        parameters = _ONE_TEXT if self.is_custom else tool.parameters
        return function_tool(
            self.function_name, description or tool.description, parameters, tool.strict
        )


def offered_tools(body: ResponseBody) -> list[OfferedTool]:
    """Those that the conversation adds come last, and replace any of the same name."""
    added = [tool for item in body.input for tool in item.tools]
    later = {each.function_name: each for each in _members(added)}
    own = (each for each in _members(body.tools) if each.function_name not in later)
    if len(offered := [*own, *later.values()]) > MAX_TOOLS:
        message = f"There are {len(offered)} tools; give {MAX_TOOLS} at most."
        raise ApiError(400, message, param="tools")
    return offered


def _members(tools: Iterable[Tool | Namespace]) -> Iterator[OfferedTool]:
    for tool in tools:
        if isinstance(tool, Tool):
            yield OfferedTool(tool)
        else:
            for place, member in enumerate(tool.tools):
                yield OfferedTool(member, tool.name, "" if place else tool.description)


def custom_input(call: ToolCall) -> str:
    """A model that gives its one text another name still means that text."""
    values = list(call.arguments.values())
    text = call.arguments.get("input", values[0] if len(values) == 1 else None)
    return text if isinstance(text, str) else to_json(call.arguments)
