"""The page's files, and its list of models. It talks to them through OpenAI's routes."""

from pathlib import Path

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

from qiln.options import DEFAULT_IMAGE_PIXELS
from qiln.serve.bodies import JsonObject
from qiln.serve.models.listing import Listed
from qiln.serve.service import Service

_STATIC = Path(__file__).with_name("static")
# Not guessed: the system's table can be wrong, and a browser then refuses to run the scripts.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {
    "/" if path.name == "index.html" else f"/page/{path.name}": path
    for path in _STATIC.iterdir()
    if path.suffix in _TYPES
}
# These need no key: they are the same on every server, and it is the page that asks for the key.
# The empty path is a prefix without its last slash, and is redirected.
PUBLIC_PATHS = ("", *_FILES)
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # with no types allowed, no text can be parsed as HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade could mix old scripts with new
}


def page_routes(service: Service) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    contents = {route: path.read_bytes() for route, path in _FILES.items()}

    def file(route: str) -> Response:
        if route not in contents:
            raise HTTPException(404)
        return Response(contents[route], 200, _HEADERS, _TYPES[_FILES[route].suffix])

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return file("/")

    @router.get("/page/models")
    def models() -> JsonObject:
        return {"models": [_card(each) for each in service.models.listed() if not each.is_alias]}

    @router.get("/page/{name}")
    async def asset(name: str) -> Response:
        return file(f"/page/{name}")

    return router


def _card(listed: Listed) -> JsonObject:
    able = listed.abilities
    if "transcribe" in able.tasks:
        kind = "speech"
    elif "generate" not in able.tasks:
        kind = "pooled"
    else:
        kind = "chat" if able.chats else "text" if able.tokenizer else "tokens"
    parent = None if listed.adapter is None else listed.offer.name
    options = listed.model.llm.options.chosen() if listed.model else listed.offer.arguments
    budget = options.get("max_image_pixels") or DEFAULT_IMAGE_PIXELS
    pixels = budget if able.sees and kind == "chat" else 0
    card = {"name": listed.name, "parent": parent, "kind": kind, "pixels": pixels}
    return {**card, "state": listed.state if listed.on_demand else "stays"}
