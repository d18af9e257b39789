"""The body of a request for a response."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from qiln.serve.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AnyObject,
    Body,
    ClientTool,
    Effort,
    GenerationBody,
    JsonObject,
    Listed,
    OpenAiHints,
    ToolName,
    TypedItem,
    expected,
)
from qiln.serve.content import Content, Text

_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


class Item(TypedItem):
    needed = _NEEDED

    type: str = Field("message", json_schema_extra={"enum": list(_NEEDED)})
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = ""


class FunctionTool(ClientTool):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: AnyObject | None = None
    strict: bool | None = None


class NamedFunction(ClientTool):
    type: Literal["function"]
    name: str


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Listed[NamedFunction] = Field(max_length=MAX_TOOLS)


class ReasoningOptions(Body):
    effort: Effort | None = None
    # Reasoning comes whole, so there is nothing to summarise.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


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
    verbosity: Literal["medium"] = "medium"


class ResponseStreamOptions(Body):
    include_obfuscation: bool = False


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseBody(GenerationBody, OpenAiHints):
    input: Annotated[
        Listed[Item],
        Field(max_length=MAX_MESSAGES),
        BeforeValidator(_items, json_schema_input_type=str | list[Item]),
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Listed[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions,
        expected('"none", "auto", "required", a named function or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()

    # Only the values that change nothing. What else can be included belongs to hosted tools.
    include: Listed[Annotated[str, Field(pattern=r"^(reasoning|\w+_call|message\.input_)")]] = []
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
