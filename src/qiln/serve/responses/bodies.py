"""The body of a request for a response."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from qiln.serve.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AnyObject,
    Body,
    Effort,
    GenerationBody,
    JsonObject,
    ListOf,
    OpenAiHints,
    ToolName,
    TypedItem,
    expected,
    only_tools,
)
from qiln.serve.content import Content, Text, ToolOutput

_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "reasoning": (),
    "item_reference": ("id",),
    "additional_tools": ("tools",),
    "agent_message": ("content",),  # from another of Codex's agents
}


class InputFormat(Body):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class Tool(Body):
    """A function takes JSON, and a custom tool any text."""

    type: Literal["function", "custom"]
    name: ToolName
    description: str | None = None
    parameters: AnyObject | None = None
    strict: bool | None = None
    format: InputFormat = InputFormat()


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[ListOf[Tool], Field(max_length=MAX_TOOLS), only_tools("function", "custom")]


Tools = Annotated[
    ListOf[Annotated[Tool | Namespace, Field(discriminator="type")]],
    Field(max_length=MAX_TOOLS),
    only_tools("function", "custom", "namespace"),
]


class Item(TypedItem):
    needed = _NEEDED

    type: str = Field("message", json_schema_extra={"enum": list(_NEEDED)})
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    summary: Text = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: ToolOutput = ""
    tools: Tools = []


class NamedTool(Body):
    type: Literal["function", "custom"]
    namespace: str = ""
    name: str


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[
        ListOf[NamedTool], Field(max_length=MAX_TOOLS), only_tools("function", "custom")
    ]


class ReasoningOptions(Body):
    effort: Effort | None = None
    # Reasoning comes whole, so there is nothing to summarise.
    summary: str | None = None
    generate_summary: str | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    schema_: AnyObject | None = Field(default=None, alias="schema")
    strict: bool = True  # enforced either way

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> "TextFormat":
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError('schema goes with "type": "json_schema", and with no other')
        return self


class TextOptions(Body):
    format: TextFormat = TextFormat(type="text")


class ResponseStreamOptions(Body):
    include_obfuscation: bool = False


def _items(value: Any) -> Any:
    def typed(item: Any) -> Any:
        is_reference = isinstance(item, dict) and item.keys() == {"id"}
        return {"type": "item_reference", **item} if is_reference else item

    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    return list(map(typed, value)) if isinstance(value, list) else value


def _includable(name: str) -> str:
    if name.endswith("logprobs"):
        raise ValueError("log-probabilities cannot be included; use /v1/chat/completions")
    return name


class ResponseBody(GenerationBody, OpenAiHints):
    input: Annotated[
        ListOf[Item],
        Field(max_length=MAX_MESSAGES),
        BeforeValidator(_items, json_schema_input_type=str | list[Item]),
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | AllowedTools,
        expected('"none", "auto", "required", a named function or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()

    # Only the values that change nothing.
    include: ListOf[Annotated[str, AfterValidator(_includable)]] = []
    truncation: Literal["disabled", "auto"] = "disabled"  # a prompt that is too long is refused
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    max_tool_calls: int | None = None  # of hosted tools
    stream_options: ResponseStreamOptions = ResponseStreamOptions()
    user: str = ""
    client_metadata: JsonObject = {}

    # Beyond OpenAI's fields.
    reasoning_budget: int | None = Field(None, ge=0)
    chat_template_kwargs: AnyObject = {}
