"""Refusals, in the shape that OpenAI's clients read."""

from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from qiln.engine.generation import CLOSED
from qiln.errors import CapacityError, EngineError, QilnError, TargetError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_LONGEST_MESSAGE = 1000  # a message may quote the request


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
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        return {
            "error": {
                "message": str(self)[:_LONGEST_MESSAGE],
                "type": _ERROR_TYPES.get(self.status, "invalid_request_error"),
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid_body(error)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    if isinstance(error, EngineError) and str(error) == CLOSED:
        return ApiError(503, "The server is shutting down.")
    if isinstance(error, EngineError | TargetError | CapacityError):
        return ApiError(503, str(error))
    if isinstance(error, QilnError):
        return ApiError(400, str(error))
    return ApiError(500, "The server failed; its log has the details.")


def _invalid_body(error: RequestValidationError) -> ApiError:
    problem = error.errors()[0]
    param = ".".join(str(part) for part in problem["loc"][1:])
    if problem["type"] == "extra_forbidden":
        message = f"{param} is not supported. Leave it out."
        return ApiError(400, message, param=param, code="unsupported_parameter")
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return ApiError(400, f"{param or 'The body'}: {reason}.", param=param or None)
