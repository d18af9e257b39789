"""Refusals: in the shape that each protocol's clients read, and in the log."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from qiln.engine.generation import CLOSED
from qiln.engine.requests.intake import PromptTooLong
from qiln.errors import CapacityError, EngineError, PackageError, QilnError, TargetError
from qiln.media.audio.reading import TooLong
from qiln.progress import notice

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_TYPES = {**_TYPES, 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    **_TYPES,
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
TOO_LONG = "context_length_exceeded"
_LONGEST_MESSAGE = 1000  # a message may quote the request
_LONGEST_LOGGED = 300


class ApiError(QilnError):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.code, self.headers = status, code, headers
        self.param = param and param[:_LONGEST_MESSAGE]

    @classmethod
    def full(cls, why: str) -> "ApiError":
        message = f"The server is full: {why}. Try again soon."
        return cls(429, message, code="queue_full", headers={"Retry-After": "1"})

    def openai_body(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Its agents know this refusal by these words, and then shorten the conversation.
        message = f"prompt is too long: {self}" if self.code == TOO_LONG else str(self)
        return {"type": "error", "error": {"type": kind, "message": message}}


def route_of(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def is_ollama(scope: Scope) -> bool:
    return route_of(scope).startswith("/api/")


def is_anthropic(scope: Scope) -> bool:
    headers = (name for name, _ in scope["headers"])
    return route_of(scope).startswith("/v1/messages") or b"anthropic-version" in headers


def logged(scope: Scope, error: Exception) -> ApiError:
    refused = as_api_error(error)
    path, message = scope["path"][:_LONGEST_LOGGED], str(refused)[:_LONGEST_LOGGED]
    notice(f"refused {scope['method']} {path!r} with {refused.status}: {message!r}")
    return refused


def refusal(scope: Scope, error: Exception) -> JSONResponse:
    """Logs it too."""
    refused = logged(scope, error)
    body = refused.anthropic_body() if is_anthropic(scope) else refused.openai_body()
    if is_ollama(scope):
        body = {"error": str(refused)}
    return JSONResponse(body, refused.status, refused.headers)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    if isinstance(error, EngineError) and str(error) == CLOSED:
        return ApiError(503, "The server is shutting down.")
    if isinstance(error, EngineError | TargetError | CapacityError | PackageError):
        return ApiError(503, str(error))
    if isinstance(error, TooLong):
        return ApiError(413, str(error), param="file", code="audio_too_long")
    if isinstance(error, QilnError):
        code = TOO_LONG if isinstance(error, PromptTooLong) else None
        return ApiError(400, str(error), code=code)
    return ApiError(500, "The server failed; its log has the details.")


def in_a_stream(reply_id: str, error: Exception) -> ApiError:
    """The status has been sent, so it travels as an event, and no handler logs a bug."""
    if not isinstance(error, QilnError):
        logging.getLogger("qiln").exception("%s failed", reply_id)
    return as_api_error(error)


def invalid_body(error: ValidationError) -> ApiError:
    problem = error.errors(include_input=False, include_url=False)[0]
    param = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        message = f"{param[:_LONGEST_LOGGED]} is not supported. Leave it out."
        return ApiError(400, message, param=param, code="unsupported_parameter")
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return ApiError(400, f"{param or 'The body'}: {reason}.", param=param or None)


def too_large(limit: int, for_pictures: int) -> ApiError:
    pictures = f"Pictures in a conversation may take {for_pictures} more."
    message = f"The body is larger than the limit of {limit} bytes. " + (
        pictures if for_pictures else "No model here takes pictures."
    )
    return ApiError(413, message, code="body_too_large")
