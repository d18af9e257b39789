"""The bodies of Ollama's requests."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from qiln.serve.bodies import (
    MAX_MESSAGES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
    AnyObject,
    Body,
    EchoedBody,
    Effort,
    JsonObject,
    ListOf,
    expected,
    only_tools,
)
from qiln.serve.completions.bodies import TopLogprobs
from qiln.serve.content import Base64Picture
from qiln.serve.retrieval.bodies import MAX_INPUTS
from qiln.units import parse_duration

_MOST_OPTIONS = 128


def _few_stops(options: JsonObject) -> JsonObject:
    stops = options.get("stop")
    stops = stops if isinstance(stops, list) else [stops]
    if len(stops) > 4 * MAX_STOPS or any(len(str(stop)) > MAX_STOP_LENGTH for stop in stops):
        raise ValueError(
            f"stop takes {4 * MAX_STOPS} texts of {MAX_STOP_LENGTH} characters at most"
        )
    return options


class Named(Body):
    model: str | None = None
    name: str | None = None  # its older spelling

    @model_validator(mode="after")
    def _one_name(self) -> "Named":
        self.model = self.model or self.name or None
        return self


class ShowBody(Named):
    verbose: bool = False


class PullBody(Named):
    stream: bool = True
    insecure: bool = False


class Loading(Named):
    keep_alive: Annotated[
        float | None, PlainValidator(parse_duration, json_schema_input_type=float | str)
    ] = None
    options: Annotated[AnyObject, Field(max_length=_MOST_OPTIONS), AfterValidator(_few_stops)] = {}
    truncate: bool = True


class EmbedBody(Loading):
    input: Annotated[
        str | Annotated[ListOf[str], Field(max_length=MAX_INPUTS)],
        expected(f"a text, or a list of up to {MAX_INPUTS}"),
    ] = []
    dimensions: int | None = None


class EmbeddingBody(Loading):
    prompt: str = ""


class Generating(Loading):
    stream: bool = True
    format: Annotated[Literal["", "json"] | AnyObject, expected('"json", or a schema')] = ""
    think: Annotated[bool | Effort | None, expected("true, false, low, medium, high or max")] = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


class GenerateBody(Generating):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: ListOf[int] = []
    raw: bool = False
    images: ListOf[Base64Picture] = []


class OllamaFunction(EchoedBody):
    name: str
    arguments: Annotated[AnyObject | str, expected("an object")] = {}


class Call(EchoedBody):
    id: str = ""
    function: OllamaFunction


def _lower(role: Any) -> Any:
    return role.lower() if isinstance(role, str) else role


class OllamaMessage(EchoedBody):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lower)]
    content: str = ""
    thinking: str = ""
    images: ListOf[Base64Picture] = []
    tool_calls: ListOf[Call] = []
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaChatBody(Generating):
    messages: ListOf[OllamaMessage] = Field([], max_length=MAX_MESSAGES)
    tools: Annotated[ListOf[AnyObject], Field(max_length=MAX_TOOLS), only_tools("function")] = []
