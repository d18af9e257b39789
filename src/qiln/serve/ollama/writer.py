"""A reply as lines of JSON. Ollama's clients take no blank line, and a call only when whole."""

import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone

from qiln.chat.conversation import Chat
from qiln.engine.results import Piece
from qiln.serve.bodies import JsonObject
from qiln.serve.completions.writer import new_call, scored_tokens
from qiln.serve.errors import ApiError
from qiln.serve.job import Job
from qiln.serve.reply import encode
from qiln.tokenizer.spelling import Spelling

MEDIA_TYPE = "application/x-ndjson"


def line(fields: JsonObject) -> str:
    return encode(fields) + "\n"


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="microseconds")


def nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by them


def said(model: str, is_chat: bool, text: str = "", **more: object) -> JsonObject:
    head = {"model": model, "created_at": iso_time(time.time())}
    more = {name: value for name, value in more.items() if value}
    if is_chat:
        return {**head, "message": {"role": "assistant", "content": text, **more}, "done": False}
    return {**head, "response": text, **more, "done": False}


class OllamaWriter:
    def __init__(
        self, job: Job, model: str, asked_at: float, *, is_chat: bool, context: bool
    ) -> None:
        """With `context`, the last line has the tokens, for a next request to go on from."""
        self.id = f"ollama-{uuid.uuid4().hex}"
        self._model, self._asked_at = model, asked_at
        self._spelling = Spelling(None if job.sampling.logprobs is None else job.served.tokenizer)
        self._is_parsed = isinstance(job.prompts[0], Chat)
        self._is_chat, self._with_context = is_chat, context
        self._load_seconds = time.monotonic() - asked_at
        self._prompt: list[int] = []
        self._calls = 0

    def whole(self, prompts: Sequence[list[int]], ends: Sequence[Piece]) -> Iterator[str]:
        self._prompt = prompts[0]
        yield encode({**self._said(ends[0]), **self._totals(ends[0])})

    def opening(self, prompts: Sequence[list[int]]) -> str:
        self._prompt = prompts[0]
        return ""

    def events(self, choice: int, piece: Piece) -> str:
        kinds = (part.kind for part in piece.parts)
        shows = any(kind in ("content", "reasoning", "called") for kind in kinds)
        is_news = shows if self._is_parsed else piece.text
        return line(self._said(piece)) if is_news or piece.logprobs else ""

    def heartbeat(self) -> str:
        return line(said(self._model, self._is_chat))

    def closing(self, ends: Sequence[Piece]) -> str:
        return line({**said(self._model, self._is_chat), **self._totals(ends[0])})

    @staticmethod
    def failure(error: ApiError) -> str:
        return line({"error": str(error)})

    def _said(self, piece: Piece) -> JsonObject:
        def text(kind: str) -> str:
            return "".join([part.text for part in piece.parts if part.kind == kind])

        calls = []
        for call in filter(None, (part.call for part in piece.parts)):
            made = new_call(call.name, call.arguments)
            calls.append({"id": made["id"], "function": {"index": self._calls, **made["function"]}})
            self._calls += 1
        content = text("content") if self._is_parsed else piece.text
        fields = said(
            self._model, self._is_chat, content, thinking=text("reasoning"), tool_calls=calls
        )
        if piece.logprobs:
            fields["logprobs"] = scored_tokens(piece, self._spelling)
        return fields

    def _totals(self, end: Piece) -> JsonObject:
        assert end.result is not None
        result, timings = end.result, end.result.timings
        totals: JsonObject = {
            "done": True,
            "done_reason": result.finish_reason,
            "total_duration": nanoseconds(time.monotonic() - self._asked_at),
            "load_duration": nanoseconds(self._load_seconds),
            "prompt_eval_count": result.prompt_tokens,
            "prompt_eval_duration": nanoseconds(timings.first_token - timings.queued),
            "eval_count": len(result.token_ids),
            "eval_duration": nanoseconds(timings.total - timings.first_token),
        }
        if self._with_context:
            ending = [] if result.stop_token is None else [result.stop_token]
            totals["context"] = [*self._prompt, *result.token_ids, *ending]
        return totals
