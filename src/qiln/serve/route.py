"""Routes whose bodies are parsed, checked and tokenised in a thread, never on the event loop."""

import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from json import detect_encoding
from typing import Any, get_type_hints

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.types import Receive, Scope, Send

from qiln.serve.errors import ApiError, invalid_body
from qiln.serve.reply import Reply, encode
from qiln.serve.service import Service
from qiln.serve.threads import LARGE_BYTES

# Each costs the parser some 30 times its bytes, in one call that no other thread can interrupt.
MAX_CONTAINERS = 100_000


def json_router(service: Service) -> APIRouter:
    """An endpoint here that takes `body` is a plain function, and returns JSON or a Response."""

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            kind = get_type_hints(self.endpoint).get("body")
            if kind is None:
                return super().get_route_handler()

            def respond(raw: bytes) -> Response:
                answer = self.endpoint(_parse(kind, raw))
                if isinstance(answer, Response):
                    return answer
                return Response(encode(answer), media_type="application/json")

            async def handle(request: Request) -> Response:
                raw = await request.body()
                return await service.lanes.run(len(raw), lambda: respond(raw), _abandon)

            return handle

    return APIRouter(route_class=Route)


class Slow(Response):
    """Work that can be long however small its request is, so it waits among the large ones."""

    def __init__(self, service: Service, work: Callable[[], Response]) -> None:
        super().__init__()
        self._lanes, self._work = service.lanes, work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._lanes.run(LARGE_BYTES + 1, self._work, _abandon)
        await response(scope, receive, send)


def _abandon(response: Response) -> None:
    if isinstance(response, Reply):
        response.close()


def _parse(kind: type[BaseModel], raw: bytes) -> BaseModel:
    try:
        text = raw.decode(detect_encoding(raw))
        _count_containers(text)
        # Unlike Python's parser, this one refuses lone surrogates and bottomless nesting.
        with _then_giving_way(len(raw)):
            data = from_json(text)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    try:
        with _then_giving_way(len(raw)):
            return kind.model_validate(data)
    except ValidationError as error:
        refusal = invalid_body(error)
    del data, text  # a traceback would keep them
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


def _count_containers(text: str) -> None:
    if text.count("[") + text.count("{") <= MAX_CONTAINERS:
        return
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    if outside_strings.count("[") + outside_strings.count("{") > MAX_CONTAINERS:
        message = f"The body has more than {MAX_CONTAINERS} arrays and objects. Split it."
        raise ApiError(413, message, code="body_too_large")
