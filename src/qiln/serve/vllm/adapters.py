"""Loading and unloading adapters over HTTP, with vLLM's routes."""

import threading
from functools import partial
from pathlib import Path

from fastapi import APIRouter, Response
from pydantic import Field
from starlette.responses import PlainTextResponse

from qiln.serve.bodies import Body
from qiln.serve.errors import ApiError
from qiln.serve.holding import with_model
from qiln.serve.models.listing import Listed, find_name
from qiln.serve.route import Slow, json_router
from qiln.serve.service import ServedModel, Service


class LoadAdapterBody(Body):
    lora_name: str = Field(min_length=1, max_length=256)
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
    model: str | None = None  # which base model it is for; by default the first


class UnloadAdapterBody(Body):
    lora_name: str


def adapter_routes(service: Service) -> APIRouter:
    router = json_router(service)
    one_at_a_time = threading.Lock()

    def allowed_folder() -> Path:
        if service.settings.adapter_dir is None:
            message = "Adapters cannot be changed over HTTP. Start the server with --adapter-dir."
            raise ApiError(403, message)
        return Path(service.settings.adapter_dir).resolve()

    def named(name: str) -> Listed | None:
        return next((each for each in service.models.listed() if each.name == name), None)

    def load(body: LoadAdapterBody, served: ServedModel) -> Response:
        folder, name = _folder_within(allowed_folder(), body.lora_path), body.lora_name
        model = served.model
        with one_at_a_time:
            # Under a model's short name, it would answer those who ask for that model.
            taken, meant = named(name), find_name(service.models.listed(), name)
            if name == model.offer.adapter or (meant and meant.adapter is None):
                raise ApiError(400, f"{name!r} is the base model's name.", param="lora_name")
            if taken and taken.offer.name != model.name:
                message = f"{name!r} is an adapter of {taken.offer.name!r}. Choose another name."
                raise ApiError(400, message, param="lora_name")
            if taken and not body.load_inplace:
                message = f"{name!r} is already loaded. Set load_inplace to replace it."
                raise ApiError(400, message, param="lora_name")
            model.llm.load_adapter(name, folder)
            model.added_adapters.add(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    def unload(name: str) -> Response:
        allowed_folder()
        with one_at_a_time:
            if (listed := named(name)) is None or listed.adapter is None or listed.model is None:
                raise ApiError(404, f"No adapter is named {name!r}.", param="lora_name")
            listed.model.llm.unload_adapter(name)
            listed.model.added_adapters.discard(name)
            service.models.review()
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    @router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    def load_lora_adapter(body: LoadAdapterBody) -> Response:
        allowed_folder()
        return with_model(
            service, body.model, None, lambda served: Slow(service, partial(load, body, served))
        )

    @router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    def unload_lora_adapter(body: UnloadAdapterBody) -> Response:
        return Slow(service, partial(unload, body.lora_name))

    return router


def _folder_within(root: Path, path: str) -> Path:
    try:
        folder = (root / path).resolve()
        if folder.is_relative_to(root) and folder.is_dir():
            return folder
    except (OSError, RuntimeError, ValueError):  # too long, a loop of links, a NUL
        pass
    # One answer for all, so that it tells nothing about the files outside.
    raise ApiError(400, "lora_path is not a folder within --adapter-dir.", param="lora_path")
