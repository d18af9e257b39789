"""Runs one request's generations and sends their reply, whole or as server-sent events."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qiln.engine.requests.intake import PromptTooLong
from qiln.engine.results import Piece
from qiln.progress import notice
from qiln.serve.bodies import JsonObject
from qiln.serve.errors import ApiError, in_a_stream
from qiln.serve.job import EVENT_STREAM, Job, Writer
from qiln.serve.outlet import SLICE_BYTES, Outlet
from qiln.serve.service import Service
from qiln.serve.threads import Lanes

MAX_SCORES = 2**22  # log-probabilities in one reply; each takes about 100 bytes until it ends
HEARTBEAT_SECONDS = 15.0  # clients and proxies give up on a stream that stays silent
_TOKENS_ON_THE_LOOP = 32  # a larger piece is written in a thread
_BYTES_PER_SCORE = 64
_PICTURE = re.compile(r'("image_url":"data:)[^"]*"')  # which the log leaves out
_JSON = (b"content-type", b"application/json")
SSE_COMMENT = ": waiting\n\n"

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def stream_headers(media_type: str = EVENT_STREAM) -> list[tuple[bytes, bytes]]:
    unbuffered = (b"x-accel-buffering", b"no")  # or nginx holds the events back
    return [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache"), unbuffered]


def named_event(kind: str, fields: JsonObject) -> str:
    return f"event: {kind}\ndata: {encode({'type': kind, **fields})}\n\n"


async def send_json(
    outlet: Outlet, lanes: Lanes, size: int, portions: Callable[[], Iterable[str]]
) -> None:
    """Writes it in a thread, a slice at a time. `size` is roughly its bytes."""
    next_slice = _in_slices(lambda: iter(portions()))
    data, last = await lanes.run(size, next_slice)
    await outlet.begin([_JSON, (b"content-length", b"%d" % len(data))] if last else [_JSON])
    await outlet.write(data, last)
    while not last:
        data, last = await lanes.run(size, next_slice)
        await outlet.write(data, last)


@contextmanager
def keeping_alive(outlet: Outlet, heartbeat: Callable[[], str]) -> Iterator[None]:
    async def beat() -> None:
        while True:
            before = outlet.last_written
            await asyncio.sleep(before + HEARTBEAT_SECONDS - time.monotonic())
            if outlet.last_written == before:
                await outlet.write(heartbeat().encode())
                outlet.last_written = time.monotonic()

    beating = asyncio.ensure_future(beat())
    try:
        yield
    finally:
        beating.cancel()


class Reply(Response):
    """Making one starts its request, in a worker thread. Sending it, or `close`, ends that."""

    def __init__(self, service: Service, job: Job, writer: Writer) -> None:
        super().__init__()
        self._service, self._job, self._writer = service, job, writer
        self._started = time.monotonic()
        model = job.served.model
        with ExitStack() as held:
            held.enter_context(model.admit(len(job.prompts) * job.n))
            _check_scores(job)
            prompts = list(map(job.served.opened, job.prompts))
            self._generations = model.llm.submit_all(
                prompts, job.sampling, job.served.adapter, stream=job.stream, n=job.n
            )
            for generation in self._generations:
                held.callback(generation.cancel)
            self._prompts = [generation.prompt_ids for generation in self._generations]
            _check_room(job, self._prompts)
            self._ends: dict[int, Piece] = {}
            self._opening = writer.opening(self._prompts).encode() if job.stream else b""
            self._asked = ""
            if service.settings.log_prompts:
                asked = encode([getattr(p, "messages", p) for p in job.prompts])
                self._asked = " " + _PICTURE.sub(r'\1..."', asked)
            self.close = held.pop_all().close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outlet = Outlet(receive, send, self._service.settings.client_timeout_seconds)
        try:
            await outlet.serve(self._stream(outlet) if self._job.stream else self._whole(outlet))
        finally:
            self.close()
            self._record("dropped, as it was not read," if outlet.dropped else "aborted")

    async def _whole(self, outlet: Outlet) -> None:
        for index, generation in enumerate(self._generations):
            async for self._ends[index] in generation:
                pass
        ends = list(self._ends.values())
        portions = partial(self._writer.whole, self._prompts, ends)
        await send_json(outlet, self._service.lanes, sum(map(self._size, ends)), portions)

    async def _stream(self, outlet: Outlet) -> None:
        await outlet.begin(stream_headers(self._job.media_type))
        await outlet.write(self._opening)
        choices = range(len(self._generations))
        relays = [asyncio.ensure_future(self._relay(index, outlet)) for index in choices]
        try:
            with keeping_alive(outlet, self._writer.heartbeat):
                await asyncio.gather(*relays)
            ending = partial(self._writer.closing, [self._ends[index] for index in choices])
        except Exception as error:
            ending = partial(self._writer.failure, in_a_stream(self._writer.id, error))
        finally:
            for relay in relays:
                relay.cancel()
        await outlet.write(await self._service.lanes.run(0, lambda: ending().encode()), last=True)

    async def _relay(self, index: int, outlet: Outlet) -> None:
        # This loop runs for every token, and competes with the kernels for a core.
        first = True
        async for piece in self._generations[index]:
            if piece.result:
                self._ends[index] = piece
            if len(piece.token_ids) > _TOKENS_ON_THE_LOOP or (first and piece.prompt_logprobs):
                work = partial(self._writer.events, index, piece)
                events = await self._service.lanes.run(self._size(piece), work)
            else:
                events = self._writer.events(index, piece)
            if events:
                await outlet.write(events.encode())
            first = False

    def _size(self, piece: Piece) -> int:
        """Roughly the bytes that it will come to."""
        tokens = len(piece.token_ids) + len(piece.prompt_logprobs or ())
        scores = self._job.sampling.logprobs
        return tokens * (4 if scores is None else (1 + scores) * _BYTES_PER_SCORE)

    def _record(self, unfinished: str) -> None:
        ends = (self._ends.get(index) for index in range(len(self._generations)))
        results = [end.result if end else None for end in ends]
        for result in results:
            self._service.metrics.count_completion(result)
        outcome = unfinished
        if all(results):
            written = sum(len(result.token_ids) for result in results if result)
            outcome = f"{sum(map(len, self._prompts[:: self._job.n]))} + {written} tokens"
        seconds = time.monotonic() - self._started
        name = self._job.served.name
        notice(f"{self._writer.id} {name!r} {outcome} in {seconds:.2f} s{self._asked}")


def _check_scores(job: Job) -> None:
    sampling, context = job.sampling, job.served.model.llm.ctx_len
    if sampling.logprobs is None:
        return
    tokens = sampling.token_limit
    if sampling.prompt_logprobs is not None:  # a text has at most a token for each byte
        tokens += max(len(p.encode()) if isinstance(p, str) else len(p) for p in job.prompts)  # type: ignore[arg-type]
    if len(job.prompts) * job.n * min(tokens, context) * (1 + sampling.logprobs) > MAX_SCORES:
        message = (
            f"The reply could hold more than {MAX_SCORES} log-probabilities. "
            "Lower max_tokens, n or the number of alternatives."
        )
        raise ApiError(400, message, param="logprobs")


def _check_room(job: Job, prompts: list[list[int]]) -> None:
    """A client that scores a prompt would take its last token for the one that it asked for."""
    sampling, context = job.sampling, job.served.model.llm.ctx_len
    scored = sampling.prompt_logprobs is not None and sampling.max_tokens != 0
    if scored and max(map(len, prompts)) == context:
        raise PromptTooLong(
            f"the prompt fills the context of {context} tokens, so none can follow it; "
            "shorten it, or set max_tokens to 0"
        )


def _in_slices(start: Callable[[], Iterator[str]]) -> Callable[[], tuple[bytes, bool]]:
    """A function that gives the next slice or so of a text, and whether that is its last."""
    portions: Iterator[str] | None = None

    def next_slice() -> tuple[bytes, bool]:
        nonlocal portions
        portions, data = portions or start(), bytearray()
        for portion in portions:
            data += portion.encode()
            if len(data) >= SLICE_BYTES:
                return bytes(data), False
        return bytes(data), True

    return next_slice
