"""Connections that end when their client stalls, which frees the socket and its buffers too."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from qiln.progress import notice


def impatient_protocol(seconds: float) -> type[H11Protocol]:
    class Connection(H11Protocol):
        _unread: asyncio.TimerHandle | None = None
        _silent: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # any byte that the kernel refuses counts
            self._await_request()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self.cycle is not None and not self.cycle.response_complete:
                self._silent = _cancelled(self._silent)
            elif self._silent is None:
                self._await_request()

        def on_response_complete(self) -> None:
            self._silent = _cancelled(self._silent)
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._unread = self.loop.call_later(seconds, self._drop)

        def resume_writing(self) -> None:
            super().resume_writing()
            self._unread = _cancelled(self._unread)

        def connection_lost(self, error: Exception | None) -> None:
            self._unread, self._silent = _cancelled(self._unread), _cancelled(self._silent)
            super().connection_lost(error)

        def _await_request(self) -> None:
            self._silent = self.loop.call_later(seconds, self.transport.abort)

        def _drop(self) -> None:
            notice(f"dropped a client that left its reply unread for {seconds:g} s")
            self.transport.abort()

    return Connection


def _cancelled(timer: asyncio.TimerHandle | None) -> asyncio.TimerHandle | None:
    if timer is not None:
        timer.cancel()
    return None
