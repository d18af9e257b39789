"""The app: the routes that belong to no protocol, and those of each protocol."""

from datetime import datetime, timezone

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from qiln.errors import QilnError
from qiln.serve.audio.routes import audio_routes
from qiln.serve.bodies import JsonObject
from qiln.serve.completions.routes import completion_routes
from qiln.serve.errors import is_anthropic, refusal
from qiln.serve.messages.routes import message_routes
from qiln.serve.middleware import Middleware
from qiln.serve.models.model import check_engine
from qiln.serve.models.pool import Models, Pool
from qiln.serve.page.routes import page_routes
from qiln.serve.responses.routes import response_routes
from qiln.serve.responses.store import Store
from qiln.serve.retrieval.routes import retrieval_routes
from qiln.serve.service import ServedModel, Service
from qiln.serve.settings import ServerSettings
from qiln.serve.vllm.adapters import adapter_routes
from qiln.serve.vllm.tokens import token_routes
from qiln.version import VERSION

_PROTOCOLS = (
    completion_routes,
    message_routes,
    retrieval_routes,
    audio_routes,
    adapter_routes,
    token_routes,
)


def create_app(
    llm: Models, settings: ServerSettings | None = None, *, store: Store | None = None
) -> FastAPI:
    """An ASGI app over an `LLM`, a list of them or a dict by name. The caller closes them.

    Apps that are given one `store` can continue each other's responses.
    """
    settings = settings or ServerSettings()
    service = Service(Pool(llm, settings), settings)
    # FastAPI's documentation pages would load scripts from another site.
    app = FastAPI(title="Qiln", version=VERSION, docs_url=None, redoc_url=None)
    app.add_middleware(Middleware, service=service)
    if origins := service.settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    for kind in (QilnError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    def card(served: ServedModel, request: Request) -> JsonObject:
        context = served.model.llm.ctx_len
        if is_anthropic(request.scope):
            created = datetime.fromtimestamp(service.started, timezone.utc).isoformat()
            named = {"type": "model", "id": served.name, "display_name": served.name}
            return {**named, "created_at": created, "max_input_tokens": context}
        return {
            "id": served.name,
            "object": "model",
            "created": service.started,
            "owned_by": "qiln",
            "parent": None if served.adapter is None else served.model.name,
            "max_model_len": context,
        }

    @app.get("/v1/models")
    async def models(request: Request) -> JsonObject:
        cards = [card(served, request) for served in service.models.served_models()]
        if is_anthropic(request.scope):
            first, last = cards[0]["id"], cards[-1]["id"]
            return {"data": cards, "has_more": False, "first_id": first, "last_id": last}
        return {"object": "list", "data": cards}

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> JsonObject:
        return card(service.models.hold(name, "generate").served(), request)

    @app.get("/health")
    async def health() -> JsonObject:
        for each in service.models.loaded():
            check_engine(each.llm, service.settings)
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for routes in _PROTOCOLS:
        app.include_router(routes(service))
    app.include_router(response_routes(service, store or Store(service.settings.max_stored_bytes)))
    if service.settings.page:
        app.include_router(page_routes(service))
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return refusal(request.scope, error)
