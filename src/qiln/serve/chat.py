"""/v1/chat/completions: its prompt, and the shape of its choices."""

from collections.abc import Sequence
from dataclasses import replace

from qiln.chat.calls import CLOSING_TAG, CallReader
from qiln.engine.results import Piece, Result
from qiln.serve.errors import ApiError
from qiln.serve.job import Job, ReplyKind, finite
from qiln.serve.messages import plain_message
from qiln.serve.protocol import ChatBody, JsonObject
from qiln.serve.sampling import read_sampling, response_schema
from qiln.serve.service import Service
from qiln.serve.tools import plan_tools
from qiln.tokenizer.spelling import Spelling

CHAT = ReplyKind("chatcmpl", "chat.completion", "chat.completion.chunk")


def prepare_chat(service: Service, body: ChatBody, adapter: str | None) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        message = "max_tokens and max_completion_tokens differ. Give one of them."
        raise ApiError(400, message, param="max_tokens")
    plan = plan_tools(body, response_schema(body))
    sampling = read_sampling(
        body,
        plan.schema,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    if plan.single:
        sampling = replace(sampling, stop=(*sampling.stop, CLOSING_TAG))
    turns = [plain_message(message) for message in body.messages]
    tools = [tool.model_dump(exclude_unset=True) for tool in body.tools if plan.names]
    prompt = service.conversations.encode(turns, tools, body.chat_template_kwargs)
    return Job(
        [service.llm.check(prompt, sampling, adapter=adapter)],
        sampling,
        lambda index: _Choice(index, CallReader(plan), service.spelling, body.return_token_ids),
    )


class _Choice:
    def __init__(self, index: int, reader: CallReader, spelling: Spelling, with_ids: bool) -> None:
        self._index = index
        self._reader = reader
        self._spelling = spelling
        self._with_ids = with_ids
        self._begun = False

    def whole(self, result: Result) -> JsonObject:
        text = self._reader.feed(result.text)
        rest, calls = self._reader.finish()
        message: JsonObject = {"role": "assistant", "content": text + rest, "refusal": None}
        if calls:
            message.update(content=text + rest or None, tool_calls=calls)
        return self._choice("message", message, result, _finish_reason(result, calls))

    def parts(self, piece: Piece) -> Sequence[JsonObject]:
        parts = []
        if not self._begun:
            self._begun = True
            parts.append(self._choice("delta", {"role": "assistant", "content": ""}))
        text = self._reader.feed(piece.text)
        rest, calls = self._reader.finish() if piece.result else ("", [])
        if text or rest or piece.logprobs or self._with_ids:
            parts.append(self._choice("delta", {"content": text + rest}, piece))
        for place, call in enumerate(calls):
            parts.append(self._choice("delta", {"tool_calls": [{"index": place, **call}]}))
        if piece.result:
            parts.append(self._choice("delta", {}, None, _finish_reason(piece.result, calls)))
        return parts

    def _choice(
        self,
        key: str,
        message: JsonObject,
        part: Piece | Result | None = None,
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

    def _logprobs(self, part: Piece | Result) -> JsonObject | None:
        if part.logprobs is None:
            return None
        tops = part.top_logprobs or [{}] * len(part.token_ids)
        content = [
            {**self._entry(token, value), "top_logprobs": [self._entry(*t) for t in top.items()]}
            for token, value, top in zip(part.token_ids, part.logprobs, tops, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> JsonObject:
        return {
            "token": self._spelling.text(token),
            "logprob": finite(logprob),
            "bytes": list(self._spelling.raw(token)),
        }


def _finish_reason(result: Result, calls: Sequence[JsonObject]) -> str:
    return "tool_calls" if calls and result.finish_reason == "stop" else result.finish_reason
