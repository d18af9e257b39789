"""The routes."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from qiln.errors import QilnError
from qiln.llm import LLM
from qiln.serve.adapters import adapter_routes
from qiln.serve.chat import CHAT, prepare_chat
from qiln.serve.completions import COMPLETION, listed_prompts, prepare_completion
from qiln.serve.errors import as_api_error
from qiln.serve.middleware import Middleware
from qiln.serve.protocol import ChatBody, CompletionBody, JsonObject
from qiln.serve.reply import Reply
from qiln.serve.service import Service, check_engine
from qiln.serve.settings import ServerSettings
from qiln.version import VERSION


def create_app(llm: LLM, settings: ServerSettings | None = None) -> FastAPI:
    """An ASGI app over `llm`, which stays the caller's to close."""
    service = Service(llm, settings or ServerSettings())
    # FastAPI's documentation pages would load scripts from another site.
    app = FastAPI(title="Qiln", version=VERSION, docs_url=None, redoc_url=None)
    app.add_middleware(Middleware, service=service)
    for kind in (QilnError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return Reply(service, COMPLETION, body, prepare_completion, len(listed_prompts(body)))

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return Reply(service, CHAT, body, prepare_chat)

    @app.get("/v1/models")
    async def models() -> JsonObject:
        return {"object": "list", "data": [service.model_card(a) for a in (None, *llm.adapters)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> JsonObject:
        return service.model_card(service.adapter_for(name))

    @app.get("/health")
    async def health() -> JsonObject:
        check_engine(llm, service.settings)
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(adapter_routes(service))
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()
