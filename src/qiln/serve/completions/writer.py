"""What both kinds of completion write round their choices."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from qiln.engine.results import Piece
from qiln.serve.bodies import JsonObject, tool_call
from qiln.serve.completions.bodies import ChoicesBody
from qiln.serve.errors import ApiError
from qiln.serve.reply import SSE_COMMENT, encode
from qiln.tokenizer.spelling import Spelling

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks
_DONE = "data: [DONE]\n\n"


def finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def scored_tokens(piece: Piece, spelling: Spelling) -> list[JsonObject]:
    def entry(token: int, logprob: float) -> JsonObject:
        spelt = {"token": spelling.text(token), "bytes": list(spelling.raw(token))}
        return {**spelt, "logprob": finite(logprob)}

    tops = piece.top_logprobs or [{}] * len(piece.token_ids)
    return [
        {**entry(token, value), "top_logprobs": [entry(*each) for each in top.items()]}
        for token, value, top in zip(piece.token_ids, piece.logprobs or (), tops, strict=True)
    ]


def new_call(name: str, arguments: str | JsonObject) -> JsonObject:
    # Mistral's templates take back only ids of nine letters and digits.
    return tool_call(uuid.uuid4().hex[:9], name, arguments)


class Choice(Protocol):
    """Writes one of a reply's choices, either whole or piece by piece."""

    def whole(self, end: Piece) -> JsonObject: ...

    def parts(self, piece: Piece) -> Sequence[JsonObject]:
        """One event's choice each; none while there is nothing to say."""


@dataclass(frozen=True)
class Names:
    id_prefix: str
    whole: str
    chunk: str


class ChoicesWriter:
    def __init__(
        self, names: Names, body: ChoicesBody, model: str, new: Callable[[int, list[int]], Choice]
    ) -> None:
        """`new` makes a choice's writer from its index and its prompt."""
        self.id = f"{names.id_prefix}-{uuid.uuid4().hex}"
        kind = names.chunk if body.stream else names.whole
        head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._head = f'{encode(head)[:-1]},"choices":['
        self._n, self._with_usage, self._new = body.n, body.stream_options.include_usage, new
        self._choices: list[Choice] = []

    def whole(self, prompts: Sequence[list[int]], ends: Sequence[Piece]) -> Iterator[str]:
        for index, end in enumerate(ends):
            choice = self._new(index, prompts[index]).whole(end)
            yield ("," if index else self._head) + encode(choice)
        yield f'],"usage":{encode(self._usage(ends))}}}'

    def opening(self, prompts: Sequence[list[int]]) -> str:
        self._choices = [self._new(index, prompt) for index, prompt in enumerate(prompts)]
        return ""

    def events(self, choice: int, piece: Piece) -> str:
        tail = '],"usage":null}' if self._with_usage else "]}"
        parts = self._choices[choice].parts(piece)
        return "".join([f"data: {self._head}{encode(part)}{tail}\n\n" for part in parts])

    @staticmethod
    def heartbeat() -> str:
        return SSE_COMMENT

    def closing(self, ends: Sequence[Piece]) -> str:
        if not self._with_usage:
            return _DONE
        return f'data: {self._head}],"usage":{encode(self._usage(ends))}}}\n\n{_DONE}'

    @staticmethod
    def failure(error: ApiError) -> str:
        return f"data: {encode(error.openai_body())}\n\n{_DONE}"

    def _usage(self, ends: Sequence[Piece]) -> JsonObject:
        results = [end.result for end in ends if end.result]
        firsts = results[:: self._n]
        prompt = sum(result.prompt_tokens for result in firsts)
        completion = sum(len(result.token_ids) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }
