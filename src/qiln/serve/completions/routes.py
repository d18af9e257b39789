"""The two routes."""

from fastapi import APIRouter, Response

from qiln.serve.completions.bodies import ChatBody, CompletionBody
from qiln.serve.completions.chat import start_chat
from qiln.serve.completions.text import start_completion
from qiln.serve.completions.writer import ChoicesWriter
from qiln.serve.holding import uses_model
from qiln.serve.job import Waiting
from qiln.serve.route import json_router
from qiln.serve.service import ServedModel, Service


def completion_routes(service: Service) -> APIRouter:
    router = json_router(service)
    waiting = Waiting(ChoicesWriter.heartbeat, ChoicesWriter.failure)

    @router.post("/v1/completions")
    @uses_model(service, "generate", waiting)
    def completions(body: CompletionBody, served: ServedModel) -> Response:
        return start_completion(service, body, served)

    @router.post("/v1/chat/completions")
    @uses_model(service, "generate", waiting)
    def chat_completions(body: ChatBody, served: ServedModel) -> Response:
        return start_chat(service, body, served)

    return router
