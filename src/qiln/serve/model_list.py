"""/v1/models, in OpenAI's shape or Anthropic's."""

from datetime import datetime, timezone

from fastapi import APIRouter, Request

from qiln.serve.bodies import JsonObject
from qiln.serve.errors import is_anthropic
from qiln.serve.models.listing import Listed
from qiln.serve.service import Service


def model_routes(service: Service) -> APIRouter:
    router = APIRouter()

    def card(listed: Listed, request: Request) -> JsonObject:
        name, able = listed.name, listed.abilities
        if is_anthropic(request.scope):
            created = datetime.fromtimestamp(service.started, timezone.utc).isoformat()
            named = {"type": "model", "id": name, "display_name": name}
            return {**named, "created_at": created, "max_input_tokens": able.context}
        return {
            "id": name,
            "object": "model",
            "created": service.started,
            "owned_by": "qiln",
            "parent": None if name == listed.offer.name else listed.offer.name,
            "max_model_len": able.context,
            "state": listed.state,
            "capabilities": able.words,
        }

    @router.get("/v1/models")
    def models(request: Request) -> JsonObject:
        cards = [card(listed, request) for listed in service.models.listed()]
        if is_anthropic(request.scope):
            first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
            return {"data": cards, "has_more": False, "first_id": first, "last_id": last}
        return {"object": "list", "data": cards}

    @router.get("/v1/models/{name:path}")
    def model(name: str, request: Request) -> JsonObject:
        return card(service.models.find(name, "generate"), request)

    return router
