"""Runs one recording, and sends its transcript."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qiln.errors import QilnError
from qiln.llm.transcribe.results import Transcript
from qiln.llm.transcribe.transcriber import Progress
from qiln.media.audio.reading import Recording
from qiln.progress import notice
from qiln.serve.audio.form import Asked
from qiln.serve.audio.writer import TranscriptWriter
from qiln.serve.errors import ApiError, in_a_stream
from qiln.serve.outlet import Outlet
from qiln.serve.reply import SSE_COMMENT, encode, keeping_alive, stream_headers
from qiln.serve.service import ServedModel, Service
from qiln.serve.threads import run_in
from qiln.wording import clock_text

_BYTES_A_SECOND = 100  # of a transcript, roughly


def failure(error: ApiError) -> str:
    return f"data: {encode(error.openai_body())}\n\n"


class TranscriptReply(Response):
    """Make it in a worker thread. Nothing runs until it is sent; a client that leaves ends it."""

    def __init__(
        self,
        service: Service,
        served: ServedModel,
        asked: Asked,
        recording: Recording,
        turns: asyncio.Semaphore,
    ) -> None:
        super().__init__()
        self._service, self._served, self._asked, self._turns = service, served, asked, turns
        transcriber = served.model.llm.transcriber
        settings = transcriber.settings(**asked.settings)
        self._job = transcriber.job(recording, settings, served.adapter)
        self._writer = TranscriptWriter(asked, served.tokenizer)
        self._id, self._outcome = f"audio-{uuid.uuid4().hex}", "aborted"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        outlet = Outlet(receive, send, self._service.settings.client_timeout_seconds)
        # However long it is, a recording gets one fair part of each batch.
        with self._served.model.admit(1):
            try:
                await outlet.serve((self._stream if self._asked.stream else self._whole)(outlet))
            finally:
                seconds = time.monotonic() - began
                notice(f"{self._id} {self._served.name!r} {self._outcome} in {seconds:.2f} s")

    async def _whole(self, outlet: Outlet) -> None:
        async with aclosing(self._progress()) as steps:
            async for transcript in steps:  # noqa: B007
                pass
        assert isinstance(transcript, Transcript)
        body = await self._service.lanes.run(
            self._size(transcript), lambda: self._writer.whole(transcript).encode()
        )
        headers = {"content-type": self._writer.media_type, "content-length": str(len(body))}
        if transcript.notice:  # plain text has no other place for it
            headers["qiln-notice"] = quote(transcript.notice, " :'", errors="replace")
        await outlet.begin([(name.encode(), value.encode()) for name, value in headers.items()])
        await outlet.write(body, last=True)

    async def _stream(self, outlet: Outlet) -> None:
        await outlet.begin(stream_headers())
        await outlet.write(self._writer.opening().encode())
        try:
            with keeping_alive(outlet, lambda: SSE_COMMENT):
                async with aclosing(self._progress()) as steps:
                    async for step in steps:
                        if isinstance(step, Progress):
                            await outlet.write(self._writer.events(step.segments).encode())
                        else:
                            transcript = step
            ending = await self._service.lanes.run(
                self._size(transcript), lambda: self._writer.closing(transcript)
            )
        except Exception as error:
            ending = failure(in_a_stream(self._id, error))
        await outlet.write(ending.encode(), last=True)

    async def _progress(self) -> AsyncGenerator[Progress | Transcript, None]:
        """The file is decoded on a thread of its own, so a long one keeps no other waiting."""
        async with self._turns:
            llm, thread = self._served.model.llm, ThreadPoolExecutor(1, "qiln-recording")
            run = llm.transcriber.run([self._job], llm)
            try:
                while event := await run_in(thread, lambda: next(iter(run), None)):
                    if isinstance(event[1], QilnError):
                        raise event[1]
                    yield event[1]
                self._outcome = f"{clock_text(self._job.recording.seconds)} of sound"
            finally:
                run.cancel()
                closed = thread.submit(run.close)
                thread.shutdown(wait=False)
                await asyncio.wait([asyncio.wrap_future(closed)])  # as the file is closed next

    def _size(self, transcript: Transcript) -> int:
        return int(transcript.duration * _BYTES_A_SECOND)
