"""The server as a process: its socket, its signals and its end."""

import asyncio
import gc
import math
import signal
import socket
import sys
from importlib import import_module

import uvicorn

from qiln.errors import OptionError
from qiln.progress import notice, warn
from qiln.serve.app import create_app
from qiln.serve.connection import impatient_protocol
from qiln.serve.hosts import is_loopback
from qiln.serve.log import stamped_log
from qiln.serve.models.pool import Models, Pool
from qiln.serve.settings import ServerSettings

# Longer than clients and proxies keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75
_LAST_WORD_SECONDS = 5  # for clients to read the error that ends their reply
# How long a thread that reads a large request may keep the loop and the engines waiting.
_SWITCH_SECONDS = 0.0005


class _DrainingServer(uvicorn.Server):
    """At the deadline, closing the engine ends each reply with an error that a client can read."""

    def __init__(self, config: uvicorn.Config, models: Pool, drain_seconds: float) -> None:
        super().__init__(config)
        self._models, self._drain_seconds = models, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        notice(f"stopping; requests in progress have {self._drain_seconds:g} s to finish")
        loop = asyncio.get_running_loop()
        loop.call_later(self._drain_seconds, loop.run_in_executor, None, self._models.close)
        await super().shutdown(sockets)


def bind(host: str, port: int) -> socket.socket:
    """Call it before loading a model, so that a taken port costs no wait."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> OptionError:
    return OptionError(
        f"cannot listen on {host} port {port}: {error}; choose another --host or --port"
    )


def announce(name: str, host: str, port: int, settings: ServerSettings) -> None:
    if not settings.keys and not is_loopback(host):
        warn("anyone who can reach this address can use the model; consider --api-key")
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    if settings.page:
        notice(f"to try it in a browser, open {address}/")
    notice(f"serving {name} at {address}/v1")


@stamped_log()
def run_server(models: Models | Pool, settings: ServerSettings, listener: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in progress have ended."""
    pool = Pool.of(models, settings)
    config = uvicorn.Config(
        create_app(pool, settings),
        http=impatient_protocol(settings.client_timeout_seconds),
        log_level="warning",
        access_log=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.drain_seconds) + _LAST_WORD_SECONDS,
    )
    server = _DrainingServer(config, pool, settings.drain_seconds)
    host, port, *_ = listener.getsockname()
    try:
        listener.listen(config.backlog)
    except OSError as error:  # another server took the port while the model loaded
        raise _cannot_listen(host, port, error) from None
    # uvicorn raises the signal again when it has drained, which by default would kill the process.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    for module in ("parser", "prompts", "template"):  # or the first conversation waits for them
        import_module(f"qiln.chat.{module}")
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # a full collection stops every thread, and would spend its time on the libraries
    named = ", ".join(model.name for model in pool.loaded())
    announce(named or "the models of `qiln list`, on demand,", host, port, settings)
    server.run([listener])
