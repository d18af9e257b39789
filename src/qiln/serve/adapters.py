"""Loading and unloading adapters over HTTP, with vLLM's routes."""

import threading
from pathlib import Path

from fastapi import APIRouter
from starlette.responses import PlainTextResponse

from qiln.serve.errors import ApiError
from qiln.serve.protocol import LoadAdapterBody, UnloadAdapterBody
from qiln.serve.service import Service


def adapter_routes(service: Service) -> APIRouter:
    router = APIRouter(default_response_class=PlainTextResponse)
    one_at_a_time = threading.Lock()

    def allowed_folder() -> Path:
        if service.settings.adapter_dir is None:
            message = "Adapters cannot be changed over HTTP. Start the server with --adapter-dir."
            raise ApiError(403, message)
        return Path(service.settings.adapter_dir).resolve()

    @router.post("/v1/load_lora_adapter")
    def load_lora_adapter(body: LoadAdapterBody) -> str:
        folder, name = _folder_within(allowed_folder(), body.lora_path), body.lora_name
        with one_at_a_time:
            if name == service.name:
                raise ApiError(400, f"{name!r} is the base model's name.", param="lora_name")
            if name in service.llm.adapters and not body.load_inplace:
                message = f"{name!r} is already loaded. Set load_inplace to replace it."
                raise ApiError(400, message, param="lora_name")
            service.llm.load_adapter(name, folder)
        return f"Success: LoRA adapter '{name}' added successfully."

    @router.post("/v1/unload_lora_adapter")
    def unload_lora_adapter(body: UnloadAdapterBody) -> str:
        allowed_folder()
        with one_at_a_time:
            if body.lora_name not in service.llm.adapters:
                raise ApiError(404, f"No adapter is named {body.lora_name!r}.", param="lora_name")
            service.llm.unload_adapter(body.lora_name)
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."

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
