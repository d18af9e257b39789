"""How a route gets its model, which then stays loaded until the reply has been sent."""

import asyncio
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from qiln.serve import reply
from qiln.serve.bodies import JsonObject
from qiln.serve.errors import in_a_stream, logged
from qiln.serve.job import Waiting
from qiln.serve.models.pool import Hold
from qiln.serve.outlet import Outlet
from qiln.serve.route import Slow, abandon, as_response
from qiln.serve.service import ServedModel, Service

Answer = Response | JsonObject


def with_model(
    service: Service,
    name: str | None,
    task: str | None,
    answer: Callable[[ServedModel], Answer],
    keep_alive: float | None = None,
    waiting: Waiting | None = None,
) -> Response:
    """Call it in a worker thread. `task` is one of `tasks_of`, and chooses if there is no name.

    `answer` runs at once if the model is loaded. Otherwise the request waits, and takes no thread.
    A stream gives `waiting`, to keep its client meanwhile.
    """
    hold = service.models.hold(name, task, keep_alive)

    def respond() -> Response:
        return as_response(answer(hold.served()))

    try:
        if hold.loading.done():
            return _Holding(hold, respond())
        return _Holding(hold, _Later(service, hold, respond, waiting))
    except BaseException:
        hold.release()
        raise


def uses_model(
    service: Service, task: str | None, waiting: Waiting | None = None
) -> Callable[[Callable[..., Answer]], Callable[..., Response]]:
    """For an endpoint of a `json_router`: its argument `served` is what `body.model` names."""

    def decorate(endpoint: Callable[..., Answer]) -> Callable[..., Response]:
        @wraps(endpoint)
        def holding(body: Any, **others: Any) -> Response:
            return with_model(
                service,
                body.model,
                task,
                lambda served: endpoint(body, served=served, **others),
                waiting=waiting if waiting and body.stream else None,
            )

        whole = inspect.signature(endpoint)  # FastAPI would take `served` for part of the request
        shown = [each for each in whole.parameters.values() if each.name != "served"]
        holding.__signature__ = whole.replace(parameters=shown)  # type: ignore[attr-defined]
        return holding

    return decorate


class _Holding(Response):
    def __init__(self, hold: Hold, response: Response) -> None:
        super().__init__()
        self._hold, self._response = hold, response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._response(scope, receive, send)
        finally:
            self._hold.release()

    def close(self) -> None:
        abandon(self._response)
        self._hold.release()


class _Later(Slow):
    """A stream begins at its first heartbeat. Until then, a refusal still has its own status."""

    def __init__(
        self, service: Service, hold: Hold, work: Callable[[], Response], waiting: Waiting | None
    ) -> None:
        super().__init__(service, work)
        self._loading, self._waiting, self._has_begun = hold.loading, waiting, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def going_on(message: Message) -> None:
            if message["type"] != "http.response.start":
                await send(message)

        outlet = Outlet(receive, send, self._service.settings.client_timeout_seconds)
        try:
            await outlet.serve(self._wait(outlet))
            if self._loading.done() and not outlet.dropped:  # or else the client has left
                await super().__call__(scope, receive, going_on if self._has_begun else send)
        except Exception as error:
            if not (self._waiting and self._has_begun):
                raise
            ending = self._waiting.failure(logged(scope, in_a_stream("a stream", error)))
            await outlet.serve(outlet.write(ending.encode(), last=True))

    async def _wait(self, outlet: Outlet) -> None:
        loading = asyncio.wrap_future(self._loading)
        try:
            while self._waiting:
                await asyncio.wait([loading], timeout=reply.HEARTBEAT_SECONDS)
                if loading.done():
                    break
                if not self._has_begun:
                    self._has_begun = True
                    await outlet.begin(reply.stream_headers(self._waiting.media_type))
                await outlet.write(self._waiting.heartbeat().encode())
            await loading
        finally:
            loading.cancel()  # the load is running, so it goes on
