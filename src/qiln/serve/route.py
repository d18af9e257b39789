"""Routes whose bodies are parsed, checked and tokenised in a thread, never on the event loop."""

import re
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from json import detect_encoding
from typing import Any, get_type_hints

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.types import Receive, Scope, Send

from qiln.engine.tenant import acting_for, current_tenant
from qiln.serve.bodies import JsonObject, Salted
from qiln.serve.errors import ApiError, invalid_body, too_large
from qiln.serve.outlet import Outlet
from qiln.serve.reply import encode
from qiln.serve.service import Service
from qiln.serve.threads import LARGE_BYTES, run_in

# Each costs the parser some 30 times its bytes, in one call that no other thread can interrupt.
MAX_CONTAINERS = 100_000
# To the end of a string that may be a picture. That costs the parser only its bytes.
_BASE64 = re.compile(rb'(?:;base64,|"data"\s*:\s*")[^"]*|"images"\s*:\s*\[[^]]*', re.IGNORECASE)
_ESCAPED = 1.125  # some encoders write base64's + and / with backslashes


def json_router(service: Service) -> APIRouter:
    """An endpoint here that takes `body` is a plain function, and returns JSON or a Response."""

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            kind = get_type_hints(self.endpoint).get("body")
            if kind is None:
                return super().get_route_handler()

            def respond(raw: bytes) -> Response:
                body = _parse(kind, raw, service)
                if isinstance(body, Salted) and body.cache_salt:
                    return _WithSalt(body.cache_salt, lambda: as_response(self.endpoint(body)))
                return as_response(self.endpoint(body))

            async def handle(request: Request) -> Response:
                raw = await request.body()
                return await service.lanes.run(len(raw), lambda: respond(raw), abandon)

            return handle

    return APIRouter(route_class=Route)


def json_response(answer: JsonObject) -> Response:
    return Response(encode(answer), media_type="application/json")


def as_response(answer: Response | JsonObject) -> Response:
    return answer if isinstance(answer, Response) else json_response(answer)


class Slow(Response):
    """Work that can be long however small its request is, so it waits among the large ones."""

    def __init__(
        self, service: Service, work: Callable[[], Response], lane: Executor | None = None
    ) -> None:
        super().__init__()
        self._service, self._work, self._lane = service, work, lane or service.lanes.large

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        made: list[Response] = []

        async def make() -> None:
            made.append(await run_in(self._lane, self._work, abandon))

        # The work of a client that leaves while it waits is never begun.
        await Outlet(receive, send, self._service.settings.client_timeout_seconds).serve(make())
        for response in made:
            await response(scope, receive, send)


class _WithSalt(Response):
    """A request's work begins when its response is made, or else when that is sent."""

    def __init__(self, salt: str, make: Callable[[], Response]) -> None:
        super().__init__()
        self._tenant = current_tenant().salted(salt)
        with acting_for(self._tenant):
            self._response = make()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with acting_for(self._tenant):
            await self._response(scope, receive, send)

    def close(self) -> None:
        abandon(self._response)


def abandon(response: Response) -> None:
    """For one that will never be sent. If it holds something, it has a `close`."""
    if close := getattr(response, "close", None):
        close()


def _parse(kind: type[BaseModel], raw: bytes, service: Service) -> BaseModel:
    size, limit = len(raw), service.settings.max_body_bytes
    if size > limit and len(_BASE64.sub(b"", raw)) > limit:
        raise too_large(limit, service.picture_bytes)
    try:
        if (encoding := detect_encoding(raw)) != "utf-8":
            raw = raw.decode(encoding).encode()
        _count_containers(raw)
        # Unlike Python's parser, this one refuses lone surrogates and bottomless nesting.
        with _then_giving_way(size):
            data = from_json(raw)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    pictures: list[int] = []  # their sizes
    try:
        with _then_giving_way(size):
            body = kind.model_validate(data, context=pictures)
        if size - _ESCAPED * sum(pictures) <= limit:
            return body
        refusal = too_large(limit, service.picture_bytes)  # a text only looked like a picture
    except ValidationError as error:
        refusal = invalid_body(error)
    del data  # a traceback would keep it
    raise refusal


@contextmanager
def _then_giving_way(size: int) -> Iterator[None]:
    """These calls keep the interpreter's lock, so after a long one other threads get as long."""
    began = time.thread_time()
    try:
        yield
    finally:
        if size > LARGE_BYTES:
            time.sleep(time.thread_time() - began)


def _count_containers(raw: bytes) -> None:
    if raw.count(b"[") + raw.count(b"{") <= MAX_CONTAINERS:
        return
    outside_strings = b"".join(raw.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    if outside_strings.count(b"[") + outside_strings.count(b"{") > MAX_CONTAINERS:
        message = f"The body has more than {MAX_CONTAINERS} arrays and objects. Split it."
        raise ApiError(413, message, code="body_too_large")
