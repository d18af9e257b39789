"""/api/chat and /api/generate."""

import re
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Response

from qiln.chat.conversation import Chat, can_chat
from qiln.engine.requests.intake import PromptLike, PromptTooLong
from qiln.progress import notice
from qiln.serve.bodies import JsonObject, tool_call
from qiln.serve.content import joined
from qiln.serve.conversations import read_in_turn
from qiln.serve.errors import ApiError
from qiln.serve.holding import Answer, with_model
from qiln.serve.infill import infill_prompt, infill_stops
from qiln.serve.job import Job, Waiting
from qiln.serve.log import passing_over
from qiln.serve.models.ollama_options import sampling_of
from qiln.serve.ollama.bodies import GenerateBody, Generating, OllamaChatBody, OllamaMessage
from qiln.serve.ollama.writer import MEDIA_TYPE, OllamaWriter, line, said
from qiln.serve.reply import Reply
from qiln.serve.route import Slow, json_response, json_router
from qiln.serve.sampling import sampling_for
from qiln.serve.service import ServedModel, Service

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # Ollama's
_JUST_THE_PROMPT = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")
_REPLY_ROOM = 1024  # tokens that a shortened conversation leaves free, in a context that is long


def generation_routes(service: Service) -> APIRouter:
    router = json_router(service)

    @router.post("/api/chat")
    def chat(body: OllamaChatBody) -> Response:
        return _Request(service, body).answer(_chat if body.messages else None)

    @router.post("/api/generate")
    def generate(body: GenerateBody) -> Response:
        return _Request(service, body).answer(_generate if body.prompt or body.suffix else None)

    return router


class _Request:
    def __init__(self, service: Service, body: Generating) -> None:
        self.service, self._body, self._asked_at = service, body, time.monotonic()
        self._is_chat, self._asked = isinstance(body, OllamaChatBody), sampling_of(body.options)
        if body.format:
            self._asked["json_schema"] = (
                {"type": "object"} if body.format == "json" else body.format
            )
        if body.logprobs:
            self._asked["logprobs"] = body.top_logprobs
        elif body.top_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.")

    def answer(self, start: Callable[..., Answer] | None) -> Response:
        """With nothing to start, it is a request to load the model, or to unload it."""
        body = self._body

        def done(reason: str) -> JsonObject:
            return {**said(body.model or "", self._is_chat), "done": True, "done_reason": reason}

        def answer(served: ServedModel) -> Answer:
            if body.options.get("num_ctx") not in (None, served.model.llm.ctx_len):
                passing_over("Ollama's num_ctx, for the whole context of", served.name)
            return start(self, body, served) if start else done("load")

        def heartbeat() -> str:
            return line(said(body.model or "", self._is_chat))

        if start is None and body.keep_alive == 0:
            self.service.models.unload(body.model)
            return json_response(done("unload"))
        streams = body.stream and start is not None  # a mere load is answered with one object
        waiting = Waiting(heartbeat, OllamaWriter.failure, MEDIA_TYPE) if streams else None
        return with_model(self.service, body.model, "generate", answer, body.keep_alive, waiting)

    def chat(self, messages: Sequence[JsonObject], tools: Sequence[JsonObject] = ()) -> Chat:
        think = self._body.think
        return self.service.chat(
            messages,
            tools=list(tools),
            template_kwargs={"enable_thinking": True} if think is True else None,
            reasoning_effort="none" if think is False else None if think is True else think,
            continue_final_message=messages[-1]["role"] == "assistant"
            and "tool_calls" not in messages[-1],
        )

    def reply(
        self, served: ServedModel, prompt: PromptLike, *, context: bool = False, **own: object
    ) -> Reply:
        body = self._body
        sampling = sampling_for(served, {**self._asked, **own}, _DEFAULTS)
        job = Job(served, [prompt], sampling, body.stream, media_type=MEDIA_TYPE)
        name = body.model or served.name
        writer = OllamaWriter(job, name, self._asked_at, is_chat=self._is_chat, context=context)
        return Reply(self.service, job, writer)


def _chat(request: _Request, body: OllamaChatBody, served: ServedModel) -> Response:
    chat = request.chat(_messages(body.messages), body.tools)

    def start() -> Response:
        try:
            return request.reply(served, chat)
        except PromptTooLong:
            if not body.truncate:
                raise
        return Slow(request.service, lambda: request.reply(served, _shortened(chat, served)))

    return read_in_turn(request.service, served, chat, start)


def _messages(given: Sequence[OllamaMessage]) -> list[JsonObject]:
    """A result names its tool, at most, where templates want the id of its call."""
    messages: list[JsonObject] = []
    unanswered: list[JsonObject] = []
    for number, message in enumerate(given):
        content = joined([*message.images, *filter(None, [message.content])])
        turn: JsonObject = {"role": message.role, "content": content}
        if message.thinking:
            turn["reasoning_content"] = message.thinking
        if message.tool_calls:
            turn["tool_calls"] = [
                tool_call(c.id or f"{number:05}{n:04}", c.function.name, c.function.arguments)
                for n, c in enumerate(message.tool_calls)
            ]
            unanswered = list(turn["tool_calls"])
        if message.role == "tool":
            by_id = [call for call in unanswered if call["id"] == message.tool_call_id]
            by_name = [call for call in unanswered if call["function"]["name"] == message.tool_name]
            if call := next(iter(by_id or by_name or unanswered), None):
                unanswered.remove(call)
                turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            elif message.tool_name:
                turn["name"] = message.tool_name
        messages.append(turn)
    return messages


def _shortened(chat: Chat, served: ServedModel) -> Chat:
    """Without its oldest exchanges, as few as will do. System messages and the last one stay."""
    messages, context = chat.messages, served.model.llm.ctx_len
    starts = [number for number, message in enumerate(messages) if message["role"] == "user"]

    def since(start: int) -> Chat:
        earlier = [message for message in messages[:start] if message["role"] == "system"]
        return replace(chat, messages=[*earlier, *messages[start:]])

    def fits(start: int) -> bool:
        return len(served.chat_tokens(since(start))) <= context - min(_REPLY_ROOM, context // 4)

    if len(starts) < 2:
        return chat
    shorter = since(starts[bisect_left(starts, True, 1, len(starts) - 1, key=fits)])
    dropped = len(messages) - len(shorter.messages)
    notice(f"left out the oldest {dropped} messages, to fit a context of {context} tokens")
    return shorter


def _generate(request: _Request, body: GenerateBody, served: ServedModel) -> Response:
    tokenizer = served.need_tokenizer()
    if body.template and not _JUST_THE_PROMPT.fullmatch(body.template):
        raise ApiError(400, "template is in Go's language, which Qiln lacks. Send raw instead.")
    if body.suffix or body.raw or body.template or not can_chat(tokenizer):
        # Without a template, Ollama too leaves the system prompt out.
        if body.images or ((body.suffix or body.raw) and (body.system or body.context)):
            raise ApiError(400, "A raw prompt takes no images, system or context. Leave them out.")
        if body.system:
            passing_over("the system prompt, for want of a chat template in", served.name)
        if body.suffix:
            prompt = infill_prompt(tokenizer, body.prompt, body.suffix)
            return request.reply(served, prompt, stop_token_ids=infill_stops(tokenizer))
        ids = body.context and [*body.context, *tokenizer.encode(body.prompt, add_special=False)]
        return request.reply(served, ids or body.prompt, context=not body.raw)
    system = [{"role": "system", "content": body.system}] if body.system else []
    chat = request.chat([*system, {"role": "user", "content": joined([*body.images, body.prompt])}])
    if not body.context:
        start = partial(request.reply, served, chat, context=not body.images)
        return read_in_turn(request.service, served, chat, start)
    if body.images:
        raise ApiError(400, "context cannot be combined with images. Use /api/chat.")
    ids = served.chat_tokens(chat)
    begins_again = ids[0] == tokenizer.bos_id == body.context[0]
    # Some templates begin every message with the tokenizer's BOS.
    is_only_first = begins_again and ids.count(ids[0]) == 1
    return request.reply(served, [*body.context, *ids[is_only_first:]], context=True)
