"""/tokenize and /detokenize."""

from collections import Counter

from fastapi import APIRouter, Response
from pydantic import Field

from qiln.serve.bodies import MAX_MESSAGES, Body, JsonObject, ListOf
from qiln.serve.completions.bodies import Conversation, Message
from qiln.serve.completions.chat import read_chat
from qiln.serve.conversations import read_in_turn
from qiln.serve.errors import ApiError
from qiln.serve.holding import uses_model
from qiln.serve.route import json_response, json_router
from qiln.serve.service import ServedModel, Service
from qiln.tokenizer.tokenizer import Tokenizer

_TEXT_PER_BODY = 4  # an id of three digits can stand for a hundred characters


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: ListOf[Message] = Field([], max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None  # None: yes for a prompt; a template writes its own
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: ListOf[int]


def token_routes(service: Service) -> APIRouter:
    router = json_router(service)

    @router.post("/tokenize")
    @uses_model(service, "generate")
    def tokenize(body: TokenizeBody, served: ServedModel) -> Response:
        tokenizer, context = served.need_tokenizer(), served.model.llm.ctx_len

        def answer(ids: list[int]) -> Response:
            spelt = list(map(tokenizer.piece_of, ids)) if body.return_token_strs else None
            counts = {"count": len(ids), "max_model_len": context}
            return json_response({**counts, "tokens": ids, "token_strs": spelt})

        def conversation() -> Response:
            ids = served.chat_tokens(chat)
            return answer(_with_special(ids, tokenizer) if body.add_special_tokens else ids)

        if body.prompt is None and body.messages:
            chat = read_chat(service, body)
            return read_in_turn(service, served, chat, conversation)
        if body.prompt is None or body.model_fields_set & Conversation.model_fields.keys():
            message = "Give either prompt, or messages and their options."
            raise ApiError(400, message, param="prompt")
        return answer(tokenizer.encode(body.prompt, body.add_special_tokens is not False))

    @router.post("/detokenize")
    @uses_model(service, "generate")
    def detokenize(body: DetokenizeBody, served: ServedModel) -> JsonObject:
        tokenizer = served.need_tokenizer()
        characters, most = 0, _TEXT_PER_BODY * service.settings.max_body_bytes
        for token, count in Counter(body.tokens).items():
            if not 0 <= token < 2**32 or (piece := tokenizer.piece_of(token)) is None:
                raise ApiError(400, f"The tokenizer has no token id {token}.", param="tokens")
            characters += count * len(piece)
        if characters > most:
            message = f"The text would have over {most} characters. Send fewer tokens at a time."
            raise ApiError(400, message, param="tokens")
        # Unlike `decode`, this lets other threads run.
        text = tokenizer.backend.decode_batch([body.tokens], skip_special_tokens=False)[0]
        return {"prompt": text}

    return router


def _with_special(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Adds what the tokenizer puts round a text, but no second BOS."""
    bare, whole = tokenizer.encode("a", add_special=False), tokenizer.encode("a")
    start = whole.index(bare[0])
    before, after = whole[:start], whole[start + len(bare) :]
    return ([] if ids[:start] == before else before) + ids + after
