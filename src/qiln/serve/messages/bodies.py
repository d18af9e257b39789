"""The bodies of a request for a message, and for its size."""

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
    Stops,
    ToolName,
    TypedItem,
    only_tools,
)
from qiln.serve.content import PictureSource, Text, ToolOutput, document_text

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
    signature: str = ""
    id: str = ""
    name: str = ""
    input: AnyObject = {}
    tool_use_id: str = ""
    content: ToolOutput = ""
    is_error: bool = False


def _blocks(value: Any) -> Any:
    def plain(block: Any) -> Any:
        text = document_text(block) if isinstance(block, dict) and "type" in block else block
        return {"type": "text", "text": text} if isinstance(text, str) else block

    if isinstance(value, str):
        return [plain(value)]
    return list(map(plain, value)) if isinstance(value, list) else value


def _without_billing(system: str) -> str:
    """Claude Code's first line changes from request to request, and is not meant for the model."""
    return system.partition("\n")[2] if system.startswith("x-anthropic-billing-header:") else system


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        ListOf[ContentBlock],
        BeforeValidator(_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: AnyObject
    input_examples: ListOf[AnyObject] = []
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
    display: str = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: AnyObject = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(Body):
    model: str | None = None
    messages: ListOf[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[Text, AfterValidator(_without_billing)] = ""
    tools: Annotated[ListOf[CustomTool], Field(max_length=MAX_TOOLS), only_tools("custom")] = []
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
