"""How a route gets its model, which then stays loaded until the reply has been sent."""

import asyncio
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qiln.serve.bodies import JsonObject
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
) -> Response:
    """Call it in a worker thread. `task` is one of `tasks_of`, and chooses if there is no name.

    `answer` runs at once if the model is loaded. Otherwise the request waits, and takes no thread.
    """
    hold = service.models.hold(name, task, keep_alive)

    def respond() -> Response:
        return as_response(answer(hold.served()))

    try:
        return _Holding(hold, respond() if hold.loading.done() else _Later(service, hold, respond))
    except BaseException:
        hold.release()
        raise


def uses_model(
    service: Service, task: str | None
) -> Callable[[Callable[..., Answer]], Callable[..., Response]]:
    """For an endpoint of a `json_router`: its argument `served` is what `body.model` names."""

    def decorate(endpoint: Callable[..., Answer]) -> Callable[..., Response]:
        @wraps(endpoint)
        def holding(body: Any, **others: Any) -> Response:
            return with_model(
                service, body.model, task, lambda served: endpoint(body, served=served, **others)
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
    def __init__(self, service: Service, hold: Hold, work: Callable[[], Response]) -> None:
        super().__init__(service, work)
        self._loading = hold.loading

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def loaded() -> None:
            await asyncio.wrap_future(self._loading)  # it is running, so this cannot cancel it

        await Outlet(receive, send, self._service.settings.client_timeout_seconds).serve(loaded())
        if self._loading.done():  # or else the client has left
            await super().__call__(scope, receive, send)
