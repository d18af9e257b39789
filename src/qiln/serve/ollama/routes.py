"""All of Ollama's routes."""

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Match, Route
from starlette.types import Scope

from qiln.serve.ollama.embedding import embedding_routes
from qiln.serve.ollama.generation import generation_routes
from qiln.serve.ollama.models import model_routes
from qiln.serve.ollama.pulling import pull_routes

OLLAMA_ROUTES = (generation_routes, embedding_routes, model_routes, pull_routes)


class Greeting(Route):
    """Clients tell by these words that the server is up. A browser goes on to the page."""

    def __init__(self) -> None:
        async def greet(request: Request) -> PlainTextResponse:
            return PlainTextResponse("Ollama is running", headers={"Vary": "Accept"})

        super().__init__("/", greet, methods=["GET", "HEAD"], include_in_schema=False)

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if scope["type"] != "http" or "text/html" in Headers(scope=scope).get("accept", ""):
            return Match.NONE, {}
        return super().matches(scope)
