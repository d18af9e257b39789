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
    EchoedBody,
    Effort,
    GenerationBody,
    JsonObject,
    ListOf,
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


def _one_of(what: str, *spellings: Any) -> Any:
    given = [value for value in spellings if value is not None]
    if len(given) > 1:
        raise RequestError(f"{what} is given in two fields; give one of them")
    return given[0] if given else None


TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StructuredOutputs(Body):
    unsupported = frozenset({"grammar", "structural_tag", "whitespace_pattern"})

    json_: AnyObject | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: ListOf[str] | None = None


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
    stop_token_ids: ListOf[int] = []
    regex: str | None = None
    choices: ListOf[str] | None = None
    return_token_ids: bool = False
    # vLLM's names for the same, and its older ones.
    structured_outputs: StructuredOutputs = StructuredOutputs.model_construct()
    guided_json: AnyObject | str | None = None
    guided_regex: str | None = None
    guided_choice: ListOf[str] | None = None

    def settings(self) -> JsonObject:
        """For `read_sampling`."""
        wanted, other = self.response_format, self.structured_outputs
        any_object = (
            {"type": "object"} if wanted.type == "json_object" or other.json_object else None
        )
        named = wanted.json_schema and wanted.json_schema.schema_
        return {
            "stop": self.stop or (),
            "stop_token_ids": self.stop_token_ids,
            "logit_bias": self.logit_bias,
            "json_schema": _one_of("a schema", named, any_object, other.json_, self.guided_json),
            "regex": _one_of("a regex", self.regex, other.regex, self.guided_regex),
            "choices": _one_of("choices", self.choices, other.choice, self.guided_choice),
        }


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        str | ListOf[int] | ListOf[str] | ListOf[ListOf[int]],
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
    unsupported = frozenset({"function_call", "audio", "images"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    tool_calls: ListOf[ToolCall] = []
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


class Tool(Body):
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
    tools: ListOf[Tool] = Field(max_length=MAX_TOOLS)


class AllowedToolChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversation(Body):
    """The fields that decide a chat's prompt."""

    messages: ListOf[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: ListOf[Tool] = Field([], max_length=MAX_TOOLS)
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
    modalities: ListOf[Literal["text"]] = []
    prediction: JsonObject = {}
    store: bool = False
