"""The HTTP app as Ray Serve replicas, each with an engine of its own."""

import logging
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.context import _get_global_client

from qiln.cluster.connection import connected, for_other_nodes, lay_out
from qiln.cluster.shared_store import SharedStore, store_name
from qiln.errors import OptionError, TargetError
from qiln.llm import LLM
from qiln.serve.app import create_app
from qiln.serve.models.model import check_engine
from qiln.serve.process import announce
from qiln.serve.settings import ServerSettings

APPLICATION = "qiln"
# Ray must pass on more requests than a replica holds, or they would queue unseen and get no 429.
_MOST_REQUESTS_PER_REPLICA = 100_000


class Replica:
    def __init__(
        self, llm_arguments: Mapping[str, Any], settings: ServerSettings, store: str
    ) -> None:
        self._store = SharedStore(store, settings.max_stored_bytes)
        self._llm = LLM(**llm_arguments)
        self._settings = settings

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._llm, self._settings, store=self._store)

    async def check_health(self) -> None:
        """Ray Serve replaces a replica when this fails."""
        check_engine(self._llm, self._settings)


def build_app(
    model: Any,
    settings: ServerSettings | None = None,
    *,
    replicas: int | None = None,
    actor_options: Mapping[str, Any] | None = None,
    **llm_arguments: Any,
) -> Any:
    """An application for `ray.serve.run`."""
    settings = settings or ServerSettings()
    if settings.adapter_dir is not None:
        raise OptionError(
            "adapter_dir cannot be used with Ray Serve, as a load would reach only one replica; "
            "name the adapters at the start"
        )
    layout = lay_out(replicas, llm_arguments.get("threads"))
    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=layout.engines,
        ray_actor_options={"num_cpus": layout.cpus, **(actor_options or {})},
        max_constructor_retry_count=3,
        max_ongoing_requests=_MOST_REQUESTS_PER_REPLICA,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(for_other_nodes(model, layout, llm_arguments), settings, store_name())


def serve_until_signalled(
    address: str, host: str, port: int, settings: ServerSettings, *, model: Any, **arguments: Any
) -> None:
    """Deploys the app, and on SIGTERM or Ctrl-C drains and removes it. The cluster stays."""
    if not port:
        raise OptionError("with --ray, give a port other than 0: every node listens on it")
    with connected(address), redirect_stdout(sys.stderr):
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        application = build_app(model, settings, **arguments)
        was_running = _check_running_serve(host, port)
        try:
            _deploy(application, host, port)
            stop = threading.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: stop.set())
            announce(settings.served_model_name or str(model), host, port, settings)
            while not stop.wait(0.2):
                pass
        finally:
            serve.delete(APPLICATION)
            if not was_running and not serve.status().applications:
                serve.shutdown()


def _check_running_serve(host: str, port: int) -> bool:
    """A running Ray Serve would silently ignore our address, and replace an app of our name."""
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return False
    if APPLICATION in serve.status().applications:
        raise OptionError(
            "this cluster already serves a Qiln model; "
            f"stop that server, or call ray.serve.delete({APPLICATION!r})"
        )
    own = client.http_config
    if (own.host, own.port) != (host, port):
        raise OptionError(f"Ray Serve is already running; give --host {own.host} --port {own.port}")
    return True


def _deploy(application: Any, host: str, port: int) -> None:
    try:
        serve.start(http_options={"host": host, "port": port})
        serve.run(application, name=APPLICATION)
    except Exception as error:  # Ray raises many kinds, and keeps a replica's own in its status
        status = serve.status().applications.get(APPLICATION)
        messages = [each.message for each in status.deployments.values()] if status else []
        lines = "\n".join([f"{type(error).__name__}: {error}", *messages]).strip().splitlines()
        ours = [line.partition(": ")[2] for line in lines if line.startswith("qiln.errors.")]
        raise TargetError(f"Ray Serve could not start the model: {(ours or lines)[-1]}") from None
