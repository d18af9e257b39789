"""What all request bodies share. A field that a body does not list is refused, never ignored."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from qiln.chat.conversation import EFFORTS

MAX_TOOLS = 128
MAX_MESSAGES = 10_000
MAX_STOPS = 16
MAX_STOP_LENGTH = 1024

_T = TypeVar("_T")
JsonObject = dict[str, Any]
# Otherwise a list of a million bad items costs a million error reports.
Listed = Annotated[list[_T], Field(fail_fast=True)]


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
Stops = Annotated[Listed[Stop], Field(max_length=MAX_STOPS)]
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
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known, given = _field_names(cls), {}
        for name, value in data.items():
            if value is not None and (name in known or cls.model_config["extra"] == "forbid"):
                given[name] = value
                if name not in known:
                    break  # one is enough to report
        return given


@cache
def _field_names(kind: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


class EchoedBody(Body):
    """Part of an earlier reply, to which clients add bookkeeping of their own."""

    model_config = ConfigDict(extra="ignore")


class TypedItem(EchoedBody):
    """One class for the items of a list, whose `type` says which fields they need."""

    needed: ClassVar[Mapping[str, tuple[str, ...]]]

    @model_validator(mode="before")
    @classmethod
    def _whole_and_of_a_known_type(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if isinstance(kind := data.get("type") or cls.model_fields["type"].default, str):
            if kind not in cls.needed:
                raise ValueError(
                    f"type {kind!r} is not supported; only text, pictures and function calls are"
                )
            for name in cls.needed[kind]:
                if data.get(name) is None:
                    raise ValueError(f"type {kind!r} needs {name}")
        return data


class ClientTool(Body):
    """A tool that the client runs. Other kinds are refused by name, before their other fields."""

    kind: ClassVar[str] = "function"

    @model_validator(mode="before")
    @classmethod
    def _not_hosted(cls, data: Any) -> Any:
        if isinstance(data, dict) and (kind := data.get("type")) not in (None, cls.kind):
            raise ValueError(
                f"a tool of type {kind!r} is not supported, as this server runs no tools; "
                f"offer it as a {cls.kind} tool that the client runs"
            )
        return data


class GenerationBody(Body):
    """The fields that every protocol takes, whether or not it defines them itself."""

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
