"""/v1/completions: its prompts, and the shape of its choices."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any

from qiln.engine.results import Piece, Result
from qiln.serve.errors import ApiError
from qiln.serve.job import Job, ReplyKind, finite
from qiln.serve.protocol import CompletionBody, JsonObject
from qiln.serve.sampling import read_sampling, response_schema
from qiln.serve.service import Service
from qiln.tokenizer.spelling import Spelling

COMPLETION = ReplyKind("cmpl", "text_completion", "text_completion")


def listed_prompts(body: CompletionBody) -> list[Any]:
    prompt = body.prompt
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    return list(prompt)


def prepare_completion(service: Service, body: CompletionBody, adapter: str | None) -> Job:
    if body.suffix:
        raise ApiError(400, "suffix is not supported. Leave it out.", param="suffix")
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of is not supported, unless it equals n.", param="best_of")
    prompts = listed_prompts(body)
    if not all(prompts):
        raise ApiError(400, "A prompt is empty. Give at least one token.", param="prompt")
    sampling = read_sampling(
        body,
        response_schema(body),
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
    )
    tokenizer = service.llm.tokenizer
    ids = [service.llm.check(prompt, sampling, adapter=adapter) for prompt in prompts]

    def echo(prompt: Any) -> str:
        if not body.echo or tokenizer is None:
            return ""
        return prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special=False)

    echoes = [echo(prompt) for prompt in prompts]
    with_ids = body.return_token_ids or tokenizer is None
    return Job(
        ids,
        sampling,
        lambda index: _Choice(
            index, ids[index // body.n], echoes[index // body.n], service.spelling, with_ids
        ),
    )


class _Choice:
    def __init__(
        self, index: int, prompt_ids: Sequence[int], echo: str, spelling: Spelling, with_ids: bool
    ) -> None:
        self._index = index
        self._prompt_ids = prompt_ids
        self._unsent_echo = echo
        self._spelling = spelling
        self._with_ids = with_ids
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = len(echo)

    def whole(self, result: Result) -> JsonObject:
        return self._choice(result)

    def parts(self, piece: Piece) -> Sequence[JsonObject]:
        choice = self._choice(piece)
        worth_sending = choice["text"] or piece.result or piece.logprobs or self._with_ids
        return (choice,) if worth_sending else ()

    def _choice(self, part: Piece | Result) -> JsonObject:
        echo, self._unsent_echo = self._unsent_echo, ""
        choice = {
            "index": self._index,
            "text": echo + part.text,
            "logprobs": None if part.logprobs is None else self._logprobs(part, echo),
            "finish_reason": part.finish_reason,
        }
        if self._with_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def _logprobs(self, part: Piece | Result, echo: str) -> JsonObject:
        ids = list(part.token_ids)
        values: list[float | None] = list(part.logprobs or ())
        tops: list[Mapping[int, float] | None] = list(part.top_logprobs or [{}] * len(ids))
        offsets = self._reply_offsets(ids)
        if part.prompt_logprobs is not None:
            ids[:0] = self._prompt_ids
            values[:0] = part.prompt_logprobs
            tops[:0] = part.prompt_top_logprobs or [None] * len(self._prompt_ids)
            offsets[:0] = self._prompt_offsets(echo)
        return {
            "tokens": [self._spelling.text(token) for token in ids],
            "token_logprobs": [None if value is None else finite(value) for value in values],
            "top_logprobs": [
                None if value is None else self._spelt({**(top or {}), token: value})
                for token, value, top in zip(ids, values, tops, strict=True)
            ],
            "text_offset": offsets,
        }

    def _spelt(self, logprobs: Mapping[int, float]) -> dict[str, float]:
        spelt: dict[str, float] = {}
        for token, value in logprobs.items():  # best first, as two tokens can be spelt alike
            spelt.setdefault(self._spelling.text(token), finite(value))
        return spelt

    def _reply_offsets(self, ids: Sequence[int]) -> list[int]:
        offsets = []
        for token in ids:
            offsets.append(self._offset)
            if not self._spelling.is_special(token):
                self._offset += len(self._characters.decode(self._spelling.raw(token)))
        return offsets

    def _prompt_offsets(self, echo: str) -> list[int]:
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        offsets, offset = [], 0
        for token in self._prompt_ids:
            offsets.append(offset)
            text = characters.decode(self._spelling.raw(token))
            if not echo.startswith(text, offset):  # the tokenizer added a marker or a space
                text = "" if self._spelling.is_special(token) else text.removeprefix(" ")
            offset = min(offset + len(text), len(echo))
        return offsets
