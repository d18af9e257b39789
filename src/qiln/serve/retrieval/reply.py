"""Runs one request's texts, and sends their vectors or scores as one JSON object."""

import time
import uuid
from collections.abc import Callable, Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qiln.llm.pooled import PooledJob
from qiln.progress import notice
from qiln.runner import Floats
from qiln.serve.bodies import JsonObject
from qiln.serve.outlet import Outlet
from qiln.serve.reply import encode, send_json
from qiln.serve.service import ServedModel, Service

# The last field has an item for each text. Those are written one by one, to keep memory flat.
Write = Callable[[list[Floats]], JsonObject | list[JsonObject]]

_BYTES_PER_NUMBER = 20


class PooledReply(Response):
    """Nothing runs until it is sent, and a client that leaves cancels what is left."""

    def __init__(self, service: Service, served: ServedModel, job: PooledJob, write: Write) -> None:
        super().__init__()
        self._service, self._served, self._job, self._write = service, served, job, write
        self._id = f"pool-{uuid.uuid4().hex}"
        self._outcome = "aborted"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model, began = self._served.model, time.monotonic()
        outlet = Outlet(receive, send, self._service.settings.client_timeout_seconds)
        # However many texts it has, a request gets one fair part of each batch.
        with model.admit(1):
            try:
                await outlet.serve(self._answer(outlet))
            finally:
                seconds = time.monotonic() - began
                asked = f" {encode(self._job.texts)}" if self._service.settings.log_prompts else ""
                name = self._served.name
                notice(f"{self._id} {name!r} {self._outcome} in {seconds:.2f} s{asked}")

    async def _answer(self, outlet: Outlet) -> None:
        rows = await self._job.arun(self._served.model.llm)
        size = sum(row.size for row in rows) * _BYTES_PER_NUMBER
        await send_json(outlet, self._service.lanes, size, lambda: self._portions(rows))
        self._outcome = f"{len(self._job)} texts, {self._job.tokens} tokens"

    def _portions(self, rows: list[Floats]) -> Iterator[str]:
        if isinstance(answer := self._write(rows), list):
            yield encode(answer)
            return
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._job.tokens)
        shared = {"id": self._id, "created": int(time.time()), "model": self._served.name}
        *fields, (name, items) = answer.items()
        yield f'{encode({**shared, **dict(fields)})[:-1]},"{name}":['
        for index, item in enumerate(items):
            yield ("," if index else "") + encode(item)
        yield f'],"usage":{encode(usage)}}}'
