"""/v1/embeddings, /v1/rerank, /classify and /tag."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from fastapi import APIRouter, Response

from qiln.llm.classify import RerankJob, paired, probabilities
from qiln.llm.embed import EmbedJob
from qiln.llm.pooled import PooledJob
from qiln.llm.tag import TagJob
from qiln.llm.texts import list_texts
from qiln.llm.zero_shot import classify_job
from qiln.runner import Floats
from qiln.serve.bodies import JsonObject
from qiln.serve.errors import ApiError
from qiln.serve.holding import uses_model
from qiln.serve.retrieval.bodies import (
    MAX_INPUTS,
    MAX_REPEATED,
    MAX_SCORED,
    ClassifyBody,
    EmbeddingsBody,
    PooledBody,
    RerankBody,
    TagBody,
)
from qiln.serve.retrieval.reply import PooledReply
from qiln.serve.route import json_router
from qiln.serve.service import ServedModel, Service
from qiln.tokenizer.tokenizer import Tokenizer

Job = TypeVar("Job", bound=PooledJob)


def retrieval_routes(service: Service) -> APIRouter:
    router = json_router(service)

    def check(
        kind: Callable[..., Job], body: PooledBody, served: ServedModel, given: Any, **settings: Any
    ) -> Job:
        field = "documents" if isinstance(body, RerankBody) else "input"
        texts = _counted(given, field)
        # Of a query, each document gets at most the context.
        query = min(len(getattr(body, "query", "")), served.model.llm.ctx_len)
        if (len(body.prompt or "") + query) * len(texts) > MAX_REPEATED:
            message = (
                f"With each of {len(texts)} texts, the prompt and query come to over "
                f"{MAX_REPEATED} characters. Shorten them, or send fewer texts at a time."
            )
            raise ApiError(400, message, param=field)
        longest = body.truncate_prompt_tokens
        return kind(
            served.model.llm.pooler,
            texts,
            served.adapter,
            prompt=body.prompt,
            prompt_name=body.prompt_name,
            truncate=body.truncate or longest is not None,
            longest=None if longest == -1 else longest,
            **settings,
        )

    @router.post("/v1/embeddings")
    @uses_model(service, "embed")
    def embeddings(body: EmbeddingsBody, served: ServedModel) -> Response:
        def spelt(row: Floats) -> Any:
            if body.encoding_format == "base64":
                return b64encode(row.astype("<f4").tobytes()).decode()
            return row.tolist()

        def write(rows: list[Floats]) -> JsonObject:
            data = (
                {"object": "embedding", "index": index, "embedding": spelt(row)}
                for index, row in enumerate(rows)
            )
            return {"object": "list", "data": data}

        has_ids = not isinstance(body.input, str) and not all(type(x) is str for x in body.input)
        if has_ids and not body.allow_token_ids:
            message = (
                "input has token ids, which are usually those of OpenAI's tokenizer and mean "
                "nothing to this model. Send texts; in LangChain, set "
                "check_embedding_ctx_length=False. For this model's own ids, set allow_token_ids."
            )
            raise ApiError(400, message, param="input")
        job = check(EmbedJob, body, served, body.input, dimensions=body.dimensions)
        return PooledReply(service, served, job, write)

    @router.post("/rerank")
    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    @uses_model(service, "rerank")
    def rerank(body: RerankBody, served: ServedModel) -> Response:
        texts = body.texts or [d if isinstance(d, str) else d.text for d in body.documents]

        def write(rows: list[Floats]) -> JsonObject | list[JsonObject]:
            results: list[JsonObject] = []
            # By the raw score, since high scores can round to the same probability.
            for index in sorted(range(len(rows)), key=lambda n: -rows[n][0])[: body.top_n]:
                score = rows[index] if body.raw_scores else probabilities(rows[index])
                if body.texts:
                    shown = {"text": texts[index]} if body.return_text else {}
                    results.append({"index": index, "score": score.item(), **shown})
                    continue
                document = {"document": {"text": texts[index]}} if body.return_documents else {}
                results.append({"index": index, "relevance_score": score.item(), **document})
            return results if body.texts else {"results": results}

        read = texts
        if (most := body.max_tokens_per_doc) and len(texts) <= MAX_INPUTS:
            read, body.truncate = _starts_of(texts, most, served.need_tokenizer()), True
        job = check(RerankJob, body, served, paired(body.query, read))
        return PooledReply(service, served, job, write)

    @router.post("/classify")
    @uses_model(service, "classify")
    def classify(body: ClassifyBody, served: ServedModel) -> Response:
        if body.labels:
            _limit_labels(body, len(body.labels))
        asked = body.model_dump(include={"labels", "hypothesis_template", "multi_label"})
        job = check(classify_job, body, served, body.input, **asked)

        def write(rows: list[Floats]) -> JsonObject:
            data = (
                {
                    "index": index,
                    "label": each.label,
                    "probs": each.probs.tolist(),
                    "logits": each.logits.tolist(),
                    "labels": each.labels,
                    "num_classes": len(each.labels),
                }
                for index, each in enumerate(job.classified(rows))
            )
            return {"object": "list", "data": data}

        return PooledReply(service, served, job, write)

    @router.post("/tag")
    @uses_model(service, "tag")
    def tag(body: TagBody, served: ServedModel) -> Response:
        texts = _counted(body.input, "input")
        if sum(map(len, texts)) > MAX_REPEATED:
            message = f"input has over {MAX_REPEATED} characters; send less at a time."
            raise ApiError(400, message, param="input")
        settings = body.model_dump(include={"aggregation", "stride"})
        job = TagJob(served.model.llm.pooler, texts, served.adapter, **settings)

        def write(rows: list[Floats]) -> JsonObject:
            data = (
                {"index": index, "entities": list(map(asdict, entities))}
                for index, entities in enumerate(job.tagged(rows))
            )
            return {"object": "list", "data": data}

        return PooledReply(service, served, job, write)

    return router


def _starts_of(texts: list[str], most: int, tokenizer: Tokenizer) -> list[str]:
    """Each as far as the end of its first `most` tokens."""
    encodings = tokenizer.backend.encode_batch(texts, add_special_tokens=False)
    return [
        text[: encoding.offsets[most - 1][1]] if len(encoding) > most else text
        for text, encoding in zip(texts, encodings, strict=True)
    ]


def _counted(given: Any, field: str) -> list[Any]:
    texts = list_texts(given)
    if not 1 <= len(texts) <= MAX_INPUTS:
        message = f"{field} has {len(texts)} texts; give from 1 to {MAX_INPUTS}."
        raise ApiError(400, message, param=field)
    return texts


def _limit_labels(body: ClassifyBody, count: int) -> None:
    """Most models read each text, and a chat model all the labels too, once for every label."""
    texts = list_texts(body.input)
    beside = len(body.prompt or "") + sum(map(len, body.labels or ()))
    characters = count * sum(len(text) + beside for text in texts if isinstance(text, str))
    if count * len(texts) > MAX_SCORED or characters > 4 * MAX_REPEATED:
        message = (
            f"{len(texts)} texts with {count} labels are over the limit of {MAX_SCORED} pairs, or "
            f"of {4 * MAX_REPEATED} characters. Send fewer at a time."
        )
        raise ApiError(400, message, param="labels")
