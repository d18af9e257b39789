"""/api/pull, which fetches from the Hugging Face hub if the operator allows that."""

import asyncio
import logging
import re
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextvars import copy_context

from fastapi import APIRouter, Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from qiln.checkpoint.hub import is_local
from qiln.errors import QilnError
from qiln.pipeline.library import from_url, full_name
from qiln.serve.budget import Budget
from qiln.serve.errors import ApiError
from qiln.serve.models.catalogue import Catalogue
from qiln.serve.ollama.bodies import PullBody
from qiln.serve.ollama.writer import MEDIA_TYPE, line
from qiln.serve.route import json_response, json_router
from qiln.serve.service import Service

_HUB_ID = re.compile(r"\w[\w.-]{0,99}/\w[\w.-]{0,99}(:\w[\w./-]{0,199})?", re.ASCII)
_MOST_PULLS = 8
_REPORT_SECONDS = 2
_SUCCESS = {"status": "success"}


def pull_routes(service: Service) -> APIRouter:
    router, pulls = json_router(service), Budget(_MOST_PULLS, "pulls")

    @router.post("/api/pull")
    def pull(body: PullBody) -> Response:
        name, catalogue = body.model or "", service.models.catalogue
        source, revision = from_url(name[:1000].removesuffix(":latest"))
        offered = [each.name for each in service.models.listed()]
        if revision is None and full_name(source, offered):
            return Response(
                line(_SUCCESS), media_type=MEDIA_TYPE if body.stream else "application/json"
            )
        if catalogue is None or not service.settings.allow_pull:
            message = (
                f"There is no model {name[:300]!r}, and clients cannot download one. Add it with "
                "`qiln pull`, or start the server with --allow-pull and no MODEL."
            )
            raise ApiError(403, message)
        if not _HUB_ID.fullmatch(source) or ".." in source or revision or is_local(source):
            message = "Qiln pulls the main branch of a Hugging Face model; write OWNER/NAME."
            raise ApiError(400, message, param="model")
        return _Pull(service, catalogue, source, pulls, stream=body.stream)

    return router


class _Pull(Response):
    """It goes on to its end even if the client leaves."""

    def __init__(
        self, service: Service, catalogue: Catalogue, source: str, pulls: Budget, *, stream: bool
    ) -> None:
        super().__init__()
        self._stream, self._status = stream, f"pulling {source}"
        self._ended: Future[str | None] = Future()  # with what went wrong
        self._ended.set_running_or_notify_cancel()
        pulls.take(1)

        def report(status: str) -> None:
            self._status = status

        def work() -> None:
            fault = None
            try:
                service.models.compiler.pull(catalogue.for_pull(source), report)
            except QilnError as error:
                fault = str(error)
            except Exception:
                logging.getLogger("qiln").exception("pulling %s failed", source)
                fault = "The server failed; its log has the details."
            pulls.take(-1)
            self._ended.set_result(fault)

        threading.Thread(None, copy_context().run, "qiln-pull", (work,), daemon=True).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._stream:
            await StreamingResponse(self._lines(), media_type=MEDIA_TYPE)(scope, receive, send)
        elif fault := await asyncio.wrap_future(self._ended):
            raise ApiError(400, fault)
        else:
            await json_response(_SUCCESS)(scope, receive, send)

    async def _lines(self) -> AsyncIterator[str]:
        ended = asyncio.wrap_future(self._ended)
        while not ended.done():
            yield line({"status": self._status})
            await asyncio.wait([ended], timeout=_REPORT_SECONDS)
        yield line({"error": fault} if (fault := ended.result()) else _SUCCESS)
