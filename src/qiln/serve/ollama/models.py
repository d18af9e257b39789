"""The routes that list and describe models."""

import json
from typing import NoReturn

from fastapi import APIRouter

from qiln.serve.bodies import JsonObject
from qiln.serve.errors import ApiError
from qiln.serve.models.listing import Listed
from qiln.serve.models.ollama_options import NAMES
from qiln.serve.ollama.bodies import ShowBody
from qiln.serve.ollama.writer import iso_time
from qiln.serve.route import json_router
from qiln.serve.service import Service
from qiln.version import VERSION

# Clients choose their features by it, so it is the release of Ollama whose API this follows.
API_VERSION = "0.13.0"
_NEVER = 10_000_000_000  # clients need a time, and Ollama too gives one that is centuries away
_CAPABILITIES = {
    "generate": "completion",
    "tools": "tools",
    "insert": "insert",
    "thinking": "thinking",
    "pictures": "vision",
    "embed": "embedding",
}


def model_routes(service: Service) -> APIRouter:
    router = json_router(service)

    @router.get("/api/version")
    async def version() -> JsonObject:
        return {"version": API_VERSION, "qiln": VERSION}

    @router.get("/api/tags")
    def tags() -> JsonObject:
        listed = service.models.listed()
        return {"models": [{**_card(each), "modified_at": _modified(each)} for each in listed]}

    @router.get("/api/ps")
    def loaded() -> JsonObject:
        def card(listed: Listed) -> JsonObject:
            memory = {"size": listed.memory, "size_vram": 0}
            until = {"expires_at": iso_time(listed.expires or _NEVER)}
            return {**_card(listed), **memory, **until, "context_length": listed.abilities.context}

        models = (each for each in service.models.listed() if each.name == each.offer.name)
        return {"models": [card(each) for each in models if each.model]}

    @router.post("/api/show")
    def show(body: ShowBody) -> JsonObject:
        listed = service.models.find(body.model, "generate")
        able, offer, family = listed.abilities, listed.offer, listed.summary.family or "qiln"
        sizes = {"context_length": able.context, "embedding_length": able.width}
        parameters = [("num_ctx", able.context)] if able.context else []
        for option, name in NAMES.items():
            value = offer.sampling.get(name)
            values = value if isinstance(value, list) else [] if value is None else [value]
            parameters += [(option, each) for each in values]
        # Clients look for these words of Go's in it, to learn what the model takes.
        template = "{{ .Prompt }}" + "{{ .Suffix }}" * able.infills + "{{ .Tools }}" * able.chats
        return {
            "modelfile": f"FROM {offer.name}\n",
            "parameters": "\n".join(
                f"{name:<30} {json.dumps(value)}" for name, value in parameters
            ),
            "template": template,
            "system": offer.system or "",
            "details": _card(listed)["details"],
            "model_info": {
                "general.architecture": family,
                "general.basename": offer.name.rpartition("/")[2].partition(":")[0],
                **{f"{family}.{name}": size for name, size in sizes.items() if size},
            },
            "capabilities": [_CAPABILITIES[word] for word in able.words if word in _CAPABILITIES],
            "modified_at": _modified(listed),
        }

    def refuse() -> NoReturn:
        message = (
            "Clients cannot create, copy, push or delete models here. "
            "Use `qiln rm`, and the aliases and models of --config."
        )
        raise ApiError(403, message)

    for route in ("create", "copy", "push", "delete"):
        router.add_api_route(
            f"/api/{route}",
            refuse,
            methods=["POST", "DELETE"],
            response_model=None,
            include_in_schema=False,
        )
    return router


def _modified(listed: Listed) -> str:
    return iso_time(listed.summary.modified)


def _card(listed: Listed) -> JsonObject:
    about, name = listed.summary, listed.name if ":" in listed.name else f"{listed.name}:latest"
    details = {
        "parent_model": "" if listed.name == listed.offer.name else listed.offer.name,
        "format": "gguf" if listed.offer.ollama else "qiln",
        "family": about.family,
        "families": [about.family],
        "parameter_size": about.parameters,
        "quantization_level": about.weights,
    }
    files = {"size": about.size, "digest": about.digest}
    return {"name": name, "model": name, **files, "details": details}
