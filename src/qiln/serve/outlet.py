"""Reads a body and sends a reply, for as long as the client is there and keeps up."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from starlette.types import Message, Receive, Send

from qiln.serve.errors import ApiError

SLICE_BYTES = 1024 * 1024


def in_time(receive: Receive, patience: float) -> Receive:
    """For a request's body, of which each slice has `patience` seconds to come."""
    began, size = time.monotonic(), 0

    async def limited() -> Message:
        nonlocal size
        deadline = began + patience * (1 + size // SLICE_BYTES)
        try:
            message = await asyncio.wait_for(receive(), deadline - time.monotonic())
        except asyncio.TimeoutError:
            fault = f"The body came too slowly: each MiB has {patience:g} seconds."
            raise ApiError(408, fault, headers={"Connection": "close"}) from None
        size += len(message.get("body", b""))
        return message

    return limited


class Outlet:
    def __init__(self, receive: Receive, send: Send, patience: float) -> None:
        """A client that takes no slice within `patience` seconds is dropped."""
        self.dropped = False
        self.last_written = time.monotonic()
        self._receive, self._send, self._patience = receive, send, patience
        self._one_writer = asyncio.Lock()
        self._waiting_since: float | None = None

    async def begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, data: bytes, last: bool = False) -> None:
        async with self._one_writer:
            for start in range(0, len(data) or last, SLICE_BYTES):
                body = data[start : start + SLICE_BYTES]
                more = not last or start + SLICE_BYTES < len(data)
                self._waiting_since = time.monotonic()
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
                self._waiting_since, self.last_written = None, time.monotonic()
            if not last:
                await asyncio.sleep(0)  # a backlog of events must not keep the loop to itself

    async def serve(self, work: Coroutine[Any, Any, None]) -> None:
        """A server goes on with a request whose client has left, unless somebody listens."""
        working, listening = asyncio.ensure_future(work), asyncio.ensure_future(self._listen())
        try:
            while not (working.done() or listening.done() or self.dropped):
                await asyncio.wait(
                    [working, listening],
                    timeout=self._patience / 4,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                since = self._waiting_since
                self.dropped = since is not None and time.monotonic() - since > self._patience
        finally:
            listening.cancel()
            working.cancel()
        await asyncio.wait([working])
        if not working.cancelled():
            working.result()

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
