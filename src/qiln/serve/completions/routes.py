"""The two routes."""

from fastapi import APIRouter, Response

from qiln.serve.completions.bodies import ChatBody, CompletionBody
from qiln.serve.completions.chat import start_chat
from qiln.serve.completions.text import start_completion
from qiln.serve.route import json_router
from qiln.serve.service import Service


def completion_routes(service: Service) -> APIRouter:
    router = json_router(service)

    @router.post("/v1/completions")
    def completions(body: CompletionBody) -> Response:
        return start_completion(service, body)

    @router.post("/v1/chat/completions")
    def chat_completions(body: ChatBody) -> Response:
        return start_chat(service, body)

    return router
