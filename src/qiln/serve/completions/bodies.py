"""The bodies of both kinds of completion."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from qiln.errors import RequestError
from qiln.serve.bodies import (
    MAX_MESSAGES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
    AnyObject,
    Body,
    ClientTool,
    EchoedBody,
    Effort,
    GenerationBody,
    JsonObject,
    Listed,
    OpenAiHints,
    Stop,
    Stops,
    ToolName,
    expected,
)
from qiln.serve.content import Content

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    schema_: AnyObject = Field(alias="schema")
    strict: bool = True  # enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema goes with "type": "json_schema", and with no other')
        return self


def _check_bias(bias: Any) -> Any:
    """Stops at the first bad entry, where pydantic would report them all."""
    for token, amount in bias.items() if isinstance(bias, dict) else ():
        is_id = token.isascii() and token.isdecimal() and len(token) <= 10
        if not (is_id and type(amount) in (int, float) and -100 <= amount <= 100):
            raise ValueError("must map token ids to numbers from -100 to 100")
    return bias


TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class ChoicesBody(GenerationBody):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[
        Stop | Stops,
        expected(f"a string or up to {MAX_STOPS}, each of at most {MAX_STOP_LENGTH} characters"),
    ] = []
    logit_bias: Annotated[dict[str, float], BeforeValidator(_check_bias)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: str = ""

    # Beyond OpenAI's fields.
    stop_token_ids: Listed[int] = []
    regex: str | None = None
    choices: Listed[str] | None = None
    guided_choice: Listed[str] | None = None  # vLLM's name for the same
    return_token_ids: bool = False

    def settings(self) -> JsonObject:
        """For `read_sampling`."""
        if self.choices is not None and self.guided_choice is not None:
            raise RequestError("choices and guided_choice are the same field; give one of them")
        wanted = self.response_format
        any_object = {"type": "object"} if wanted.type == "json_object" else None
        return {
            "stop": self.stop or (),
            "stop_token_ids": self.stop_token_ids,
            "logit_bias": self.logit_bias,
            "json_schema": wanted.json_schema.schema_ if wanted.json_schema else any_object,
            "regex": self.regex,
            "choices": self.guided_choice if self.choices is None else self.choices,
        }


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        str | Listed[int] | Listed[str] | Listed[Listed[int]],
        expected("a string, a list of token ids, or a list of either"),
    ]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    suffix: str = ""


class FunctionCall(EchoedBody):
    name: str
    arguments: str


class ToolCall(EchoedBody):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    tool_calls: Listed[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    # Clients send these back with an earlier reply. They are not part of a prompt.
    annotations: list[Any] = Field([], exclude=True)
    parsed: Any = Field(None, exclude=True)
    cache_control: Any = Field(None, exclude=True)


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: AnyObject | None = None
    strict: bool = False


class Tool(ClientTool):
    type: Literal["function"]
    function: Function
    cache_control: Any = Field(None, exclude=True)


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Listed[Tool] = Field(max_length=MAX_TOOLS)


class AllowedToolChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversation(Body):
    """The fields that decide a chat's prompt."""

    messages: Listed[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Listed[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | AllowedToolChoice,
        expected('"none", "auto", "required", a named function or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    # These three are vLLM's.
    chat_template_kwargs: AnyObject = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class ChatBody(ChoicesBody, Conversation, OpenAiHints):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    reasoning_budget: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: Listed[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    prediction: JsonObject = {}
    store: bool = False
