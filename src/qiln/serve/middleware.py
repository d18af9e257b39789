"""What every request passes first: its Host, the API key, and limits on its body."""

import hmac
from collections.abc import Callable
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qiln.engine.tenant import Tenant, acting_for
from qiln.serve.audio.upload import UPLOAD_PATHS
from qiln.serve.budget import Budget
from qiln.serve.errors import ApiError, is_anthropic, is_ollama, refusal, route_of, too_large
from qiln.serve.hosts import answers_to, is_loopback
from qiln.serve.outlet import in_time
from qiln.serve.page.routes import PUBLIC_PATHS
from qiln.serve.service import Service
from qiln.serve.threads import LARGE_BYTES

_OPEN_PATHS = ("/", "/health", "/metrics")  # probes and scrapers seldom carry a key
_CONVERSATIONS = (
    *("/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize"),
    *("/api/chat", "/api/generate"),
)
LARGEST_BODIES_HELD = 32
LARGEST_PICTURES_HELD = 4


class Middleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._settings = service.settings
        # A prefix folder outlives the server, so the salt depends on the key, and not its name.
        self._tenants = {
            key.encode(): Tenant(name).salted(key) if name else Tenant()
            for name, key in service.settings.keys.items()
        }
        self._metrics = service.metrics
        self._open_paths = _OPEN_PATHS + (PUBLIC_PATHS if service.settings.page else ())
        self._picture_bytes = service.picture_bytes
        # Of the requests that have not ended. What exceeds max_body_bytes can only be pictures.
        most = LARGEST_BODIES_HELD * self._settings.max_body_bytes
        self._bodies = Budget(most, "bytes of large requests")
        self._pictures = Budget(LARGEST_PICTURES_HELD * self._picture_bytes, "bytes of pictures")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.count_response(message["status"])
            await send(message)

        async def replayed() -> Message:
            return unread.pop() if unread else await receive()

        is_upload = route_of(scope) in UPLOAD_PATHS  # which its route takes to disk, as it comes
        with ExitStack() as holding:
            try:
                holding.enter_context(acting_for(self._identify(scope)))
                unread = [] if is_upload else await self._admit(scope, receive, holding.callback)
            except ApiError as error:
                await refusal(scope, error)(scope, receive, counted)
                return
            try:
                if unread or is_upload:
                    await self._app(scope, replayed, counted)
            except Exception:
                self._metrics.count_response(500)  # which an outer layer sends
                raise

    async def _admit(
        self, scope: Scope, receive: Receive, at_end: Callable[..., object]
    ) -> list[Message]:
        """The whole body as one message, or none if the client has left."""
        headers = Headers(scope=scope)
        if (declared := headers.get("content-length", "")).isdecimal():
            self._check_size(scope, int(declared))
        body, receive = bytearray(), in_time(receive, self._settings.client_timeout_seconds)
        held = {self._bodies: 0, self._pictures: 0}
        for budget in held:
            at_end(lambda own: own.take(-held[own]), budget)
        while True:
            message = await receive()
            if message["type"] != "http.request":
                return []
            body += message.get("body", b"")
            self._check_size(scope, len(body))
            if len(body) > LARGE_BYTES:
                text_size = min(len(body), self._settings.max_body_bytes)
                for budget, size in zip(held, (text_size, len(body) - text_size), strict=True):
                    budget.take(size - held[budget])
                    held[budget] = size
            if not message.get("more_body"):
                break
        # A web page can post any other type to a local server without the browser asking first.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        # Ollama's clients send any type. A browser's post always has an Origin.
        is_json = kind == "application/json" or (is_ollama(scope) and "origin" not in headers)
        if body and scope["method"] == "POST" and not is_json:
            raise ApiError(415, "Send the body with 'Content-Type: application/json'.")
        return [{"type": "http.request", "body": bytes(body)}]

    def _check_host(self, scope: Scope, host: str) -> None:
        stated, (address, _) = self._settings.allowed_hosts, scope.get("server") or ("", None)
        if (stated or is_loopback(address)) and not answers_to(host, stated):
            message = (
                f"This server does not answer to the host {host[:100]!r}. "
                "Call it as localhost, or start it with --allow-host and that name."
            )
            raise ApiError(403, message, code="host_not_allowed")

    def _identify(self, scope: Scope) -> Tenant:
        headers = Headers(scope=scope)
        self._check_host(scope, headers.get("host", ""))
        if not self._tenants or route_of(scope) in self._open_paths:
            return Tenant()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for given in (bearer, headers.get("x-api-key", "")):
            for key, tenant in self._tenants.items():
                if hmac.compare_digest(given.encode("latin-1"), key):
                    return tenant
        header = "x-api-key: KEY" if is_anthropic(scope) else "Authorization: Bearer KEY"
        raise ApiError(
            401,
            f"The API key is missing or wrong. Send it as '{header}'.",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )

    def _check_size(self, scope: Scope, size: int) -> None:
        limit, pictures = self._settings.max_body_bytes, self._picture_bytes
        if size > limit + (pictures if route_of(scope).startswith(_CONVERSATIONS) else 0):
            raise too_large(limit, pictures)
