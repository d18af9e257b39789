"""What all request bodies share.

A client's next release must not break the server, so an unknown field is passed over, with a line
in the log. One that is known to change the answer, or that looks like a misspelling, is refused.
"""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from qiln.chat.conversation import EFFORTS
from qiln.serve.log import passing_over

MAX_TOOLS = 512
MAX_MESSAGES = 10_000
MAX_STOPS = 16
MAX_STOP_LENGTH = 1024
MAX_UNKNOWN_FIELDS = 64  # in one object

_LONGEST_NAME = 64
_NEUTRAL: tuple[object, ...] = (False, "", [], {})
_OF_HOSTED_TOOLS = re.compile(r"_(call|call_output|tool_use|tool_result)$")
_SAYS_SOMETHING = frozenset(
    {"content", "text", "source", "data", "url", "image_url", "file_id", "file_url", "file_data"}
)

_T = TypeVar("_T")
JsonObject = dict[str, Any]
# Otherwise a list of a million bad items costs a million error reports.
ListOf = Annotated[list[_T], Field(fail_fast=True)]


def _finite(value: JsonObject) -> JsonObject:
    json.dumps(value, allow_nan=False)
    return value


def _effort(value: str) -> str:
    if value not in EFFORTS:
        raise ValueError(f"must be one of {', '.join(EFFORTS)}")
    return value


AnyObject = Annotated[JsonObject, AfterValidator(_finite)]
Effort = Annotated[str, AfterValidator(_effort), Field(json_schema_extra={"enum": list(EFFORTS)})]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[ListOf[Stop], Field(max_length=MAX_STOPS)]
ToolName = Annotated[str, Field(min_length=1, max_length=128)]


def expected(description: str) -> WrapValidator:
    """Gives a union one plain complaint, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


class Body(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        json_schema_extra={"additionalProperties": True},
    )
    # Fields of other servers and protocols that would change the answer, if the class lacks them.
    unsupported: ClassVar[frozenset[str]] = frozenset()
    logs_unknown: ClassVar[bool] = True

    @model_validator(mode="wrap")
    @classmethod
    def _known_fields(cls, data: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Null means the default."""
        if not isinstance(data, dict):
            return handler(data)
        known, given, unknown = _field_names(cls), {}, []
        for name, value in data.items():
            if value is None:
                continue
            if name in known:
                given[name] = value
            elif name in cls.unsupported and value not in _NEUTRAL:
                own = {key: data[key] for key in known if data.get(key) is not None}
                return handler({**own, name: value})  # which refuses it by name
            elif cls.logs_unknown:
                unknown.append(name)
                if len(unknown) > MAX_UNKNOWN_FIELDS:
                    raise ValueError(f"has over {MAX_UNKNOWN_FIELDS} unknown fields")
                if meant := _near_miss(cls, name):
                    raise ValueError(f"{name} is not a field; did you mean {meant}?")
        body = handler(given)
        for name in unknown:
            passing_over("the field", name)
        return body


@cache
def _field_names(kind: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


def _near_miss(kind: type[BaseModel], name: str) -> str | None:
    """The field that differs from it by one slip, besides case and separators."""
    known = _slips_of_fields(kind)
    return next((known[slip] for slip in _slips(name[:_LONGEST_NAME]) if slip in known), None)


@cache
def _slips_of_fields(kind: type[BaseModel]) -> dict[str, str]:
    return {slip: name for name in sorted(_field_names(kind)) for slip in _slips(name)}


def _slips(name: str) -> list[str]:
    """Two names are one slip apart if they are equal once each has lost a letter, or none."""
    bare = name.lower().replace("_", "").replace("-", "")
    return [bare, *(bare[:at] + bare[at + 1 :] for at in range(len(bare)) if len(bare) > 3)]


class EchoedBody(Body):
    """Part of an earlier reply, to which clients add bookkeeping of their own."""

    logs_unknown = False


class TypedItem(EchoedBody):
    """One class for the items of a list, whose `type` says which fields they need.

    One of another type keeps only that, unless it holds something that the model should read.
    """

    needed: ClassVar[Mapping[str, tuple[str, ...]]]

    @model_validator(mode="wrap")  # so that it still sees the unknown fields
    @classmethod
    def _whole_and_of_a_known_type(cls, data: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        return handler(cls._checked(data))

    @classmethod
    def _checked(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if not isinstance(kind := data.get("type") or cls.model_fields["type"].default, str):
            return data
        if kind not in cls.needed:
            if data.keys() & {*_SAYS_SOMETHING, kind} and not _OF_HOSTED_TOOLS.search(kind):
                raise ValueError(
                    f"type {kind!r} is not supported; only text, pictures and tool calls are"
                )
            passing_over("the conversation's items of type", kind)
            return {"type": kind}
        for name in cls.needed[kind]:
            if data.get(name) is None:
                raise ValueError(f"type {kind!r} needs {name}")
        return data


def only_tools(*kinds: str) -> BeforeValidator:
    """Leaves out the tools that a provider would run or define, as this server has none."""

    def is_kept(tool: Any) -> bool:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if isinstance(kind, str) and kind not in kinds:
            passing_over("the hosted tool", kind)
            return False
        return True

    return BeforeValidator(
        lambda tools: [*filter(is_kept, tools)] if type(tools) is list else tools
    )


class Salted(Body):
    cache_salt: str = ""  # vLLM's: requests share cached prefixes only if theirs are equal


class GenerationBody(Salted):
    """The fields that every protocol takes, whether or not it defines them itself."""

    unsupported = frozenset(
        {
            *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"),
            *("n", "n_predict", "stop", "stop_sequences", "stop_token_ids", "echo", "suffix"),
            *("prompt", "messages", "input", "system", "instructions", "documents", "prefill"),
            *("conversation", "previous_response_id", "thread", "chat_template", "audio"),
            *("tools", "functions", "function_call", "logprobs", "prompt_logprobs", "logit_bias"),
            *("reasoning", "reasoning_effort", "thinking", "enable_thinking", "think"),
            *("response_format", "json_schema", "format", "regex", "choices", "grammar"),
            *("structured_outputs", "guided_json", "guided_regex", "guided_choice"),
            *("guided_grammar", "structural_tag", "bad_words", "allowed_token_ids"),
            *("use_beam_search", "best_of", "typical_p", "mirostat", "repeat_penalty"),
            *("truncate_prompt_tokens", "include_stop_str_in_output", "prompt_embeds"),
        }
    )

    model: str | None = None
    stream: bool = False
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = None
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False


class OpenAiHints(Body):
    """About billing, storage and speed: they cannot change a result."""

    metadata: AnyObject = {}
    prompt_cache_key: str = ""
    prompt_cache_options: JsonObject = {}
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    service_tier: str = ""


def function_tool(
    name: str, description: str | None, parameters: JsonObject | None, strict: bool | None
) -> JsonObject:
    """In the chat API's shape, which templates take."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {**function, "strict": strict or None}}


def named_tool(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name}}


def tool_call(call_id: str, name: str, arguments: str | JsonObject) -> JsonObject:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
