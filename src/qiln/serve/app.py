"""The app: the routes that belong to no protocol, and those of each protocol."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from qiln.errors import QilnError
from qiln.serve.audio.routes import audio_routes
from qiln.serve.bodies import JsonObject
from qiln.serve.completions.routes import completion_routes
from qiln.serve.errors import refusal
from qiln.serve.messages.routes import message_routes
from qiln.serve.middleware import Middleware
from qiln.serve.model_list import model_routes
from qiln.serve.models.pool import Models, Pool
from qiln.serve.ollama.routes import OLLAMA_ROUTES, Greeting
from qiln.serve.page.routes import page_routes
from qiln.serve.responses.routes import response_routes
from qiln.serve.responses.store import Store
from qiln.serve.retrieval.routes import retrieval_routes
from qiln.serve.service import Service
from qiln.serve.settings import ServerSettings
from qiln.serve.vllm.adapters import adapter_routes
from qiln.serve.vllm.tokens import token_routes
from qiln.version import VERSION

_PROTOCOLS = (
    *OLLAMA_ROUTES,
    model_routes,
    completion_routes,
    message_routes,
    retrieval_routes,
    audio_routes,
    adapter_routes,
    token_routes,
)


def create_app(
    llm: Models | Pool, settings: ServerSettings | None = None, *, store: Store | None = None
) -> FastAPI:
    """An ASGI app over an `LLM`, a list of them or a dict by name. The caller closes them.

    Apps that are given one `store` can continue each other's responses.
    """
    settings = settings or ServerSettings()
    service = Service(Pool.of(llm, settings), settings)
    # FastAPI's documentation pages would load scripts from another site.
    app = FastAPI(title="Qiln", version=VERSION, docs_url=None, redoc_url=None)
    app.add_middleware(Middleware, service=service)
    if origins := service.settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    for kind in (QilnError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    async def health() -> JsonObject:
        service.models.check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.router.routes.append(Greeting())
    for routes in _PROTOCOLS:
        app.include_router(routes(service))
    app.include_router(response_routes(service, store or Store(service.settings.max_stored_bytes)))
    if service.settings.page:
        app.include_router(page_routes(service))
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return refusal(request.scope, error)
