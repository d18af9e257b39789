"""The bodies of a request for a message, and for its size."""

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
    Stops,
    ToolName,
    TypedItem,
)
from qiln.serve.content import Content, PictureSource, Text

_NEEDED = {
    "text": ("text",),
    "image": ("source",),
    "thinking": ("thinking",),
    "redacted_thinking": (),  # which only its maker can read
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
}


class ContentBlock(TypedItem):
    needed = _NEEDED

    type: str = Field(json_schema_extra={"enum": list(_NEEDED)})
    text: str = ""
    source: PictureSource = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: AnyObject = {}
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False


def _blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Listed[ContentBlock],
        BeforeValidator(_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]


class CustomTool(ClientTool):
    kind = "custom"

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: AnyObject
    strict: bool = False
    eager_input_streaming: bool = False
    cache_control: JsonObject = {}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _name_goes_with_its_type(self) -> "ToolChoice":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('name goes with "type": "tool", and with no other')
        return self


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: AnyObject = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(Body):
    model: str | None = None
    messages: Listed[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Text = ""
    tools: Listed[CustomTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place
    chat_template_kwargs: AnyObject = {}  # not Anthropic's

    # Hints about billing, caching and speed, and leave to shorten a conversation.
    cache_control: JsonObject = {}
    context_management: JsonObject = {}
    speed: str = ""


class MessageBody(GenerationBody, CountBody):
    max_tokens: int = Field(ge=0)
    stop_sequences: Stops = []
    metadata: JsonObject = {}
    service_tier: str = ""
    inference_geo: str = ""
