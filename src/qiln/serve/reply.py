"""Runs one request's generations and sends their reply, whole or as server-sent events."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qiln.engine.generation import Generation
from qiln.engine.results import Result
from qiln.errors import QilnError
from qiln.progress import notice
from qiln.serve.errors import as_api_error
from qiln.serve.job import ChoiceWriter, Job, ReplyKind
from qiln.serve.protocol import GenerationBody, JsonObject
from qiln.serve.service import Service

BodyT = TypeVar("BodyT", bound=GenerationBody)

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Reply(Response, Generic[BodyT]):
    """Does all its work while it is being sent, so that one `finally` frees what it holds."""

    def __init__(
        self,
        service: Service,
        kind: ReplyKind,
        body: BodyT,
        prepare: Callable[[Service, BodyT, str | None], Job],
        prompt_count: int = 1,
    ) -> None:
        super().__init__()
        self._service = service
        self._request = body
        self._prepare = prepare
        self._adapter = service.adapter_for(body.model)
        self._results: list[Result | None] = []
        self._sequences = prompt_count * body.n
        self._head = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "object": kind.chunk if body.stream else kind.whole,
            "created": int(time.time()),
            "model": service.name if self._adapter is None else self._adapter,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit(self._sequences):
            await _until_disconnect(self._run(scope, receive, send), receive)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        # Tokenizing, or compiling a schema, must not hold up the streams on this loop.
        job = await asyncio.to_thread(self._prepare, self._service, self._request, self._adapter)
        generations = self._submit(job)
        self._results = [None] * len(generations)
        try:
            if self._request.stream:
                await self._stream(job, generations, send)
            else:
                for index, generation in enumerate(generations):
                    self._results[index] = await generation.aresult()
                content = await asyncio.to_thread(self._whole, job)
                await Response(content, media_type="application/json")(scope, receive, send)
        finally:
            for generation in generations:
                generation.cancel()
            self._record(time.monotonic() - started)

    def _submit(self, job: Job) -> list[Generation]:
        seed, n = job.sampling.seed, self._request.n
        samplings = [
            job.sampling
            if seed is None or not choice
            else replace(job.sampling, seed=seed + choice)
            for choice in range(n)
        ]
        return self._service.llm.submit_all(
            [prompt for prompt in job.prompts for _ in range(n)],
            samplings * len(job.prompts),
            adapters=self._adapter,
            stream=self._request.stream,
        )

    def _whole(self, job: Job) -> str:
        choices = [job.writer(i).whole(result) for i, result in enumerate(self._results) if result]
        return _encode({**self._head, "choices": choices, "usage": self._usage()})

    async def _stream(self, job: Job, generations: Sequence[Generation], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        relays = [
            asyncio.ensure_future(self._relay(index, generation, job.writer(index), send))
            for index, generation in enumerate(generations)
        ]
        ending = ""
        try:
            await asyncio.gather(*relays)
            if self._request.stream_options.include_usage:
                ending = _event({**self._head, "choices": [], "usage": self._usage()})
        except Exception as error:  # the status has been sent, so the error travels as an event
            if not isinstance(error, QilnError):
                logging.getLogger("qiln").exception("%s failed", self._head["id"])
            ending = _event(as_api_error(error).body())
        finally:
            for relay in relays:
                relay.cancel()
        await send({"type": "http.response.body", "body": f"{ending}data: [DONE]\n\n".encode()})

    async def _relay(
        self, index: int, generation: Generation, writer: ChoiceWriter, send: Send
    ) -> None:
        # This loop runs for every token, and competes with the kernels for a core.
        before = f'data: {_encode(self._head)[:-1]},"choices":['
        after = (
            "]}\n\n" if not self._request.stream_options.include_usage else '],"usage":null}\n\n'
        )
        async for piece in generation:
            self._results[index] = piece.result
            if parts := writer.parts(piece):
                events = "".join([f"{before}{_encode(part)}{after}" for part in parts]).encode()
                await send({"type": "http.response.body", "body": events, "more_body": True})

    def _usage(self) -> JsonObject:
        firsts = [result for result in self._results[:: self._request.n] if result]
        prompt = sum(result.prompt_tokens for result in firsts)
        completion = sum(len(result.token_ids) for result in self._results if result)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }

    def _record(self, seconds: float) -> None:
        for result in self._results:
            self._service.metrics.count_completion(result)
        outcome = "aborted"
        if all(self._results):
            outcome = "{prompt_tokens} + {completion_tokens} tokens".format_map(self._usage())
        line = f"{self._head['id']} {self._head['model']!r} {outcome} in {seconds:.2f} s"
        if self._service.settings.log_prompts:
            asked = self._request.model_dump(include={"prompt", "messages"}, exclude_unset=True)
            line += f" {_encode(asked)}"
        notice(line)


def _event(payload: JsonObject) -> str:
    return f"data: {_encode(payload)}\n\n"


async def _until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """A server goes on with a request whose client has left, unless somebody listens for that."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(listen())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        working.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()
