"""OpenAI's batch files. Each request goes to the server's own routes, with no socket between."""

import asyncio
import json
import sqlite3
import threading
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from logging import WARNING, LogRecord
from reprlib import repr as brief
from typing import Any, BinaryIO

from qiln.batch.entry import BadLine, Cells, Entry, FailedResult, Item
from qiln.batch.pictures import file_at_fault, has_pictures, with_data_urls
from qiln.batch.prompts import PromptsFile
from qiln.batch.records import Outcome, json_line
from qiln.batch.running import SaveEarly, in_order
from qiln.batch.saved import Joined
from qiln.engine.sampling.settings import Sampling
from qiln.errors import EngineError
from qiln.progress import logger

App = Callable[..., Awaitable[None]]  # ASGI
URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")

_FIELDS = ("custom_id", "method", "url", "body")
_NO_SAMPLING = Sampling()  # it is in the body
_OK, _UNAVAILABLE = 200, 503


@dataclass(frozen=True)
class Response:
    status_code: int
    body: Any


def read_requests(file: PromptsFile) -> Iterator[Item]:
    """An entry's prompt is its URL and its body."""
    # On disk, so that memory does not grow with the file.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE ids (id PRIMARY KEY)")
        for row in file.rows():
            number, cells = row.number, row.cells
            label = cells.get("custom_id")
            if not (problem := row.problem or _problem(cells)):
                added = seen.execute("INSERT OR IGNORE INTO ids VALUES (?)", [ascii(label)])
                if added.rowcount:
                    yield Entry(number, [cells["url"], cells["body"]], _NO_SAMPLING, id=label)
                    continue
                problem = f"an earlier line has the custom_id {brief(label)} too; make it unique"
            yield BadLine(number, problem, label)


def _problem(cells: Cells) -> str | None:
    if unknown := cells.keys() - _FIELDS:
        return f"unknown field {brief(min(unknown))}; a batch request has {', '.join(_FIELDS)}"
    if not isinstance(cells.get("custom_id"), str):
        return "custom_id must be a text"
    if cells.get("method", "POST") != "POST":
        return 'method must be "POST"'
    if cells.get("url") not in URLS:
        return f"url must be one of {', '.join(URLS)}, not {brief(cells.get('url'))}"
    if not isinstance(cells.get("body"), dict):
        return "body must be an object"
    return "a batch cannot stream; leave out stream" if cells["body"].get("stream") else None


def answer_requests(
    app: App,
    prepare: Callable[[str, Cells], Cells],
    items: Iterable[Item],
    ahead: int,
    save_early: SaveEarly | None,
) -> Generator[tuple[Item, Outcome], None, None]:
    """`prepare` makes the body to send from a request's URL and body."""
    with _event_loop() as loop:

        def start(entry: Entry) -> _Pending:
            url, body = entry.prompt[0], entry.prompt[1]
            assert isinstance(body, dict)
            posting = _post(app, url, prepare(url, with_data_urls(body, url)))
            return _Pending(entry, asyncio.run_coroutine_threadsafe(posting, loop))

        yield from in_order(items, start, ahead, save_early)


class _Pending:
    def __init__(self, entry: Entry, response: Future[Response]) -> None:
        self._entry, self._response, self.unread = entry, response, response.done

    def result(self) -> Response:
        response = self._response.result()
        if response.status_code == _OK:
            return response
        message = response.body["error"]["message"]
        if response.status_code == _UNAVAILABLE:
            raise EngineError(message)  # this fails the run, and not just one request
        if has_pictures(self._entry) and (named := file_at_fault(self._entry)):
            message = response.body["error"]["message"] = str(named)
        raise FailedResult(message, response)


@contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    def is_ours(record: LogRecord) -> bool:
        """Not the server's line for each request."""
        return record.thread != thread.ident or record.levelno >= WARNING

    async def cancel_all() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="qiln-requests", daemon=True)
    logger.addFilter(is_ours)
    thread.start()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(cancel_all(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        logger.removeFilter(is_ours)


async def _post(app: App, url: str, body: Cells) -> Response:
    unread = [{"type": "http.request", "body": json.dumps(body).encode()}]
    sent: list[Mapping[str, Any]] = []

    async def receive() -> Any:
        return unread.pop() if unread else await asyncio.Future()  # this client never leaves

    async def send(message: Mapping[str, Any]) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": url, "query_string": b""}
    await app({**scope, "headers": [(b"content-type", b"application/json")]}, receive, send)
    return Response(sent[0]["status"], json.loads(b"".join(part["body"] for part in sent[1:])))


def output_line(record: Mapping[str, Any]) -> bytes:
    """As in OpenAI's files, `error` is only for a line that never became a request."""
    number, response, error = record["line"], None, None
    if "status_code" in record:
        response = {"status_code": record["status_code"], "request_id": f"req_{number}"}
        response["body"] = record["body"]
    else:
        error = {"code": "invalid_request", "message": record["error"], "line": number}
    labels = {"id": f"batch_req_{number}", "custom_id": record.get("id")}
    return json_line({**labels, "response": response, "error": error})


def write_responses(file: BinaryIO, joined: Joined) -> None:
    file.writelines(output_line(record) for _, record in joined())
