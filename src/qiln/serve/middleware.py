"""What every request passes first: the API key, and a body that is JSON and not too large."""

import hmac

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qiln.inputs import detect_encoding
from qiln.serve.errors import ApiError
from qiln.serve.service import Service

_OPEN_PATHS = ("/health", "/metrics")  # probes and scrapers seldom carry a key


class Middleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._settings = service.settings
        self._metrics = service.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.count_response(message["status"])
            await send(message)

        request = Request(scope, receive)
        try:
            if scope["path"].removeprefix(scope.get("root_path", "")) not in _OPEN_PATHS:
                self._check_key(request.headers)
            body = await self._read_body(request)
            if body and request.method == "POST":
                _check_json(request.headers, body)
        except ApiError as error:
            await error.response()(scope, receive, counted)
        except ClientDisconnect:
            pass
        else:
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def replayed() -> Message:
                return unread.pop() if unread else await receive()

            try:
                await self._app(scope, replayed, counted)
            except Exception:
                self._metrics.count_response(500)  # which an outer layer sends
                raise

    def _check_key(self, headers: Headers) -> None:
        key = self._settings.api_key
        if key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        if scheme.lower() != "bearer" or not matches:
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    async def _read_body(self, request: Request) -> bytes:
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            self._check_size(int(declared))
        body = bytearray()
        async for part in request.stream():
            body += part
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        limit = self._settings.max_body_bytes
        if size > limit:
            message = f"The body is larger than the limit of {limit} bytes."
            raise ApiError(413, message, code="body_too_large")


def _check_json(headers: Headers, body: bytes) -> None:
    # A web page can post any other type to a local server without the browser asking first.
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body with 'Content-Type: application/json'.")
    try:
        # Unlike Python's parser, this one refuses lone surrogates and bottomless nesting.
        from_json(body.decode(detect_encoding(body)))
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
