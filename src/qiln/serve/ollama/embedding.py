"""/api/embed, and the older /api/embeddings."""

import time

from fastapi import APIRouter, Response

from qiln.llm.embed import EmbedJob
from qiln.llm.pooled import unit_length
from qiln.runner import Floats
from qiln.serve.bodies import JsonObject
from qiln.serve.holding import Answer, with_model
from qiln.serve.log import passing_over
from qiln.serve.ollama.bodies import EmbedBody, EmbeddingBody, Loading
from qiln.serve.ollama.writer import nanoseconds
from qiln.serve.retrieval.reply import PooledReply
from qiln.serve.route import json_router
from qiln.serve.service import ServedModel, Service


def embedding_routes(service: Service) -> APIRouter:
    router = json_router(service)

    @router.post("/api/embed")
    def embed(body: EmbedBody) -> Response:
        asked_at = time.monotonic()
        _pass_over_options(body)

        def answer(served: ServedModel) -> Answer:
            head = {"model": body.model or served.name}
            if not body.input:
                return {**head, "embeddings": []}
            loading = nanoseconds(time.monotonic() - asked_at)
            settings = {"truncate": body.truncate, "dimensions": body.dimensions or None}
            job = EmbedJob(served.model.llm.pooler, body.input, served.adapter, **settings)

            def write(rows: list[Floats]) -> JsonObject:
                return {
                    **head,
                    "total_duration": nanoseconds(time.monotonic() - asked_at),
                    "load_duration": loading,
                    "prompt_eval_count": job.tokens,
                    "embeddings": (unit_length(row).tolist() for row in rows),  # as Ollama's are
                }

            return PooledReply(service, served, job, write)

        return with_model(service, body.model, "embed", answer, body.keep_alive)

    @router.post("/api/embeddings")
    def embeddings(body: EmbeddingBody) -> Response:
        _pass_over_options(body)

        def answer(served: ServedModel) -> Answer:
            if not body.prompt:
                return {"embedding": []}
            pooler = served.model.llm.pooler
            job = EmbedJob(pooler, [body.prompt], served.adapter, truncate=body.truncate)
            return PooledReply(service, served, job, lambda rows: {"embedding": rows[0].tolist()})

        return with_model(service, body.model, "embed", answer, body.keep_alive)

    return router


def _pass_over_options(body: Loading) -> None:
    for option, value in body.options.items():
        if value is not None:
            passing_over("Ollama's option for embeddings", option)
