"""Renders a checkpoint's chat template in a sandbox, with the names that transformers offers it."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from functools import lru_cache
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qiln.errors import CheckpointError, RequestError
from qiln.wording import first_line

_MOST_GROWTH = 12  # of JSON by indenting; a schema of six levels grows about fivefold
_MOST_SECONDS = 20  # of processor time; Gemma 4's template is quadratic in the messages


class TooSlow(RequestError):
    """Rendering was given up, so there is no use in trying it another way."""


class _Refusal(TemplateError):
    """The template itself has turned the conversation down."""


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def render(
    source: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    variables: Mapping[str, Any],
) -> str:
    template = compiled(source)
    conversation = _plain_messages(messages)
    names = {"documents": None, **variables, "messages": conversation, "tools": plain_json(tools)}
    pieces, deadline = [], time.thread_time() + _MOST_SECONDS
    try:
        for piece in template.generate(names):
            pieces.append(piece)
            if time.thread_time() > deadline:
                break
        else:
            return "".join(pieces)
    except _Refusal as error:
        raise RequestError(f"the chat template refuses this conversation: {error}") from error
    except SecurityError as error:
        raise CheckpointError(f"the chat template is unsafe: {first_line(error)}") from error
    except Exception as error:  # a template is a program, and fails in any way on odd messages
        raise RequestError(
            f"the chat template cannot render these messages: {first_line(error)}"
        ) from error
    raise TooSlow(
        f"the chat template takes over {_MOST_SECONDS} seconds for these {len(conversation)} "
        "messages; send fewer"
    )


@lru_cache(maxsize=16)
def compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    helpers: dict[str, Callable[[str], str]] = {"raise_exception": _refuse, "strftime_now": _now}
    try:
        return environment.from_string(source, globals=helpers)
    except (TemplateError, SyntaxError, RecursionError) as error:
        raise CheckpointError(
            f"the model's chat template is damaged ({first_line(error)}); use a raw prompt"
        ) from error


def _refuse(message: str) -> str:
    raise _Refusal(message)


def _now(layout: str) -> str:
    from datetime import datetime

    return datetime.now().strftime(layout)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    if layout.get("indent") is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
    # Indenting multiplies a deep value's size by its depth.
    room, pieces = len(json.dumps(value)) * _MOST_GROWTH + 4096, []
    for piece in json.JSONEncoder(ensure_ascii=ensure_ascii, **layout).iterencode(value):
        if (room := room - len(piece)) < 0:
            raise _Refusal("a tool or value is too large for its depth of nesting")
        pieces.append(piece)
    return "".join(pieces)


def plain_json(value: Any) -> Any:
    """Leaves only JSON's types, so that a template can call no method of a caller's object."""

    def unpack(other: Any) -> Any:
        if is_dataclass(other) and not isinstance(other, type):
            return asdict(other)
        return dict(other) if isinstance(other, Mapping) else other.model_dump()

    try:
        return json.loads(json.dumps(value, default=unpack))
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise RequestError(
            f"messages and tools may hold only JSON values: {first_line(error)}"
        ) from error


def _plain_messages(messages: Any) -> list[dict[str, Any]]:
    conversation = plain_json(messages)
    if not isinstance(conversation, list) or not conversation:
        raise RequestError("a conversation is a list of at least one {'role', 'content'} message")
    for number, message in enumerate(conversation, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RequestError(f"message {number} has no role, such as 'user' or 'assistant'")
        if message.get("content") is None and not message.get("tool_calls"):
            raise RequestError(f"message {number} has no content")
    # A template would print a null as "None", but copes with a missing key.
    return [{k: v for k, v in message.items() if v is not None} for message in conversation]
