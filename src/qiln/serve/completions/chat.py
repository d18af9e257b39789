"""/v1/chat/completions: its prompt, and the shape of its choices."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from starlette.responses import Response

from qiln.chat.conversation import Chat
from qiln.engine.results import Piece
from qiln.serve.bodies import JsonObject
from qiln.serve.completions.bodies import ChatBody, Conversation
from qiln.serve.completions.writer import ChoicesWriter, Names, new_call, scored_tokens
from qiln.serve.conversations import read_in_turn
from qiln.serve.errors import ApiError
from qiln.serve.job import Job
from qiln.serve.reply import Reply
from qiln.serve.sampling import read_sampling
from qiln.serve.service import ServedModel, Service
from qiln.tokenizer.spelling import Spelling

_NAMES = Names("chatcmpl", "chat.completion", "chat.completion.chunk")


def start_chat(service: Service, body: ChatBody, served: ServedModel) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        message = "max_tokens and max_completion_tokens differ. Give one of them."
        raise ApiError(400, message, param="max_tokens")
    sampling = read_sampling(
        body,
        served,
        **body.settings(),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        reasoning_budget=body.reasoning_budget,
    )
    spelling = Spelling(served.tokenizer if body.logprobs else None)
    writer = ChoicesWriter(
        _NAMES, body, served.name, lambda index, _: _Choice(index, spelling, body.return_token_ids)
    )
    chat = read_chat(service, body)
    job = Job(served, [chat], sampling, body.stream, body.n)
    return read_in_turn(service, served, chat, partial(Reply, service, job, writer))


def read_chat(service: Service, body: Conversation) -> Chat:
    variables, choice = body.chat_template_kwargs, body.tool_choice
    if body.add_generation_prompt and body.continue_final_message:
        message = "continue_final_message and add_generation_prompt cannot both be true."
        raise ApiError(400, message, param="add_generation_prompt")
    if body.add_generation_prompt is False and not body.continue_final_message:
        variables = {**variables, "add_generation_prompt": False}
    return service.chat(
        [message.model_dump(exclude_none=True) for message in body.messages],
        tools=[tool.model_dump(exclude_unset=True) for tool in body.tools],
        tool_choice=choice if isinstance(choice, str) else choice.model_dump(),
        parallel_tool_calls=body.parallel_tool_calls,
        template_kwargs=variables,
        reasoning_effort=body.reasoning_effort,
        continue_final_message=body.continue_final_message,
    )


def _reasoning(text: str) -> JsonObject:
    """OpenAI has no field for it, and other servers' clients read one or the other of these."""
    return {"reasoning_content": text, "reasoning": text}


class _Choice:
    def __init__(self, index: int, spelling: Spelling, with_ids: bool) -> None:
        self._index = index
        self._spelling = spelling
        self._with_ids = with_ids
        self._begun = False
        self._calls = 0

    def whole(self, end: Piece) -> JsonObject:
        assert end.result is not None
        content, reasoning = end.result.content, end.result.reasoning
        message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
        if reasoning:
            message.update(_reasoning(reasoning))
        if calls := [new_call(part.call.name, part.text) for part in end.parts if part.call]:
            message.update(content=content or None, tool_calls=calls)
        return self._choice("message", message, end, _finish_reason(end))

    def parts(self, piece: Piece) -> Sequence[JsonObject]:
        deltas = list(self._deltas(piece))
        if not deltas and (piece.logprobs or self._with_ids):
            deltas = [{"content": ""}]
        parts = [self._choice("delta", d, None if n else piece) for n, d in enumerate(deltas)]
        if not self._begun:
            self._begun = True
            parts.insert(0, self._choice("delta", {"role": "assistant", "content": ""}))
        if piece.result:
            parts.append(self._choice("delta", {}, None, _finish_reason(piece)))
        return parts

    def _deltas(self, piece: Piece) -> Iterator[JsonObject]:
        for kind, run in groupby(piece.parts, lambda part: part.kind):
            text = "".join([part.text for part in run])
            if kind == "content":
                yield {"content": text}
            elif kind == "reasoning":
                yield _reasoning(text)
            elif kind == "call":
                self._calls += 1
                yield {"tool_calls": [{"index": self._calls - 1, **new_call(text, "")}]}
            elif kind == "arguments":
                yield {"tool_calls": [{"index": self._calls - 1, "function": {"arguments": text}}]}

    def _choice(
        self,
        key: str,
        message: JsonObject,
        part: Piece | None = None,
        finish_reason: str | None = None,
    ) -> JsonObject:
        choice = {
            "index": self._index,
            key: message,
            "logprobs": None if part is None else self._logprobs(part),
            "finish_reason": finish_reason,
        }
        if self._with_ids and part is not None:
            choice["token_ids"] = part.token_ids
        return choice

    def _logprobs(self, part: Piece) -> JsonObject | None:
        if part.logprobs is None:
            return None
        return {"content": scored_tokens(part, self._spelling), "refusal": None}


def _finish_reason(end: Piece) -> str | None:
    called = end.result and end.result.tool_calls and end.finish_reason == "stop"
    return "tool_calls" if called else end.finish_reason
