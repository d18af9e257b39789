"""The request bodies. A field that is not listed here is refused, never ignored."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

JsonObject = dict[str, Any]
MAX_CHOICES = 128
MAX_TOOLS = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20


def _expected(description: str) -> WrapValidator:
    """Gives a union one plain complaint, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


class EchoedBody(Body):
    """Part of an earlier reply, to which clients add bookkeeping of their own."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    schema_: JsonObject = Field(alias="schema")
    strict: bool = True  # enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema goes with "type": "json_schema", and with no other')
        return self


Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class GenerationBody(Body):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = None
    stop: Annotated[
        Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)],
        _expected(f"a string or up to {MAX_STOPS}, each of at most {MAX_STOP_LENGTH} characters"),
    ] = []
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: str = ""

    # Beyond OpenAI's fields.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    regex: str | None = None
    return_token_ids: bool = False


class CompletionBody(GenerationBody):
    prompt: Annotated[
        str | list[int] | list[str] | list[list[int]],
        _expected("a string, a list of token ids, or a list of either"),
    ]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    suffix: str = ""


class TextPart(Body):
    type: Literal["text"]
    text: str


class FunctionCall(EchoedBody):
    name: str
    arguments: str


class ToolCall(EchoedBody):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | list[TextPart], _expected("a string or a list of text parts; only text is supported")
    ] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    # Clients send these back with an earlier reply. They are not part of a prompt.
    annotations: list[Any] = []
    parsed: Any = None


class Function(Body):
    name: str = Field(min_length=1, max_length=128)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool,
        _expected('"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'),
    ] = "auto"
    parallel_tool_calls: bool | None = None
    modalities: list[Literal["text"]] = []
    chat_template_kwargs: JsonObject = {}  # vLLM's; Qwen3 takes enable_thinking

    # Hints about billing, storage and speed: they cannot change a result.
    metadata: JsonObject = {}
    prediction: JsonObject = {}
    prompt_cache_key: str = ""
    prompt_cache_options: JsonObject = {}
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    service_tier: str = ""
    store: bool = False


class LoadAdapterBody(Body):
    lora_name: str = Field(min_length=1, max_length=256)
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


class UnloadAdapterBody(Body):
    lora_name: str
