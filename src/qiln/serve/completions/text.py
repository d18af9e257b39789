"""/v1/completions: its prompts, and the shape of its choices."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from qiln.engine.results import Piece
from qiln.serve.bodies import JsonObject
from qiln.serve.completions.bodies import CompletionBody
from qiln.serve.completions.writer import ChoicesWriter, Names, finite
from qiln.serve.errors import ApiError
from qiln.serve.infill import infill_prompt, infill_stops
from qiln.serve.job import Job
from qiln.serve.reply import Reply
from qiln.serve.sampling import read_sampling
from qiln.serve.service import ServedModel, Service
from qiln.tokenizer.spelling import Spelling

_NAMES = Names("cmpl", "text_completion", "text_completion")


def start_completion(service: Service, body: CompletionBody, served: ServedModel) -> Reply:
    prompt = body.prompt
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of is not supported, unless it equals n.", param="best_of")
    alone = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts: list[Any] = [prompt] if alone else list(prompt)
    if body.suffix:
        if body.echo or not all(isinstance(each, str) for each in prompts):
            raise ApiError(400, "suffix needs a prompt of text, and no echo.", param="suffix")
        prompts = [infill_prompt(served.tokenizer, each, body.suffix) for each in prompts]
    if not all(prompts):
        raise ApiError(400, "A prompt is empty. Give at least one token.", param="prompt")
    sampling = read_sampling(
        body,
        served,
        **body.settings(),
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
    )
    tokenizer = served.tokenizer
    if body.suffix and tokenizer and not sampling.is_structured:
        ends = [*sampling.stop_token_ids, *infill_stops(tokenizer)]
        sampling = replace(sampling, stop_token_ids=ends)
    spelling = Spelling(None if body.logprobs is None else tokenizer)
    with_ids = body.return_token_ids or tokenizer is None

    @cache
    def echo(place: int) -> str:
        given = prompts[place]
        if not body.echo or tokenizer is None:
            return ""
        return given if isinstance(given, str) else tokenizer.decode(given, skip_special=False)

    def choice(index: int, prompt_ids: list[int]) -> _Choice:
        return _Choice(index, prompt_ids, echo(index // body.n), spelling, with_ids)

    job = Job(served, prompts, sampling, body.stream, body.n)
    return Reply(service, job, ChoicesWriter(_NAMES, body, served.name, choice))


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

    def whole(self, end: Piece) -> JsonObject:
        return self._choice(end)

    def parts(self, piece: Piece) -> Sequence[JsonObject]:
        choice = self._choice(piece)
        worth_sending = choice["text"] or piece.result or piece.logprobs or self._with_ids
        return (choice,) if worth_sending else ()

    def _choice(self, part: Piece) -> JsonObject:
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

    def _logprobs(self, part: Piece, echo: str) -> JsonObject:
        ids = list(part.token_ids)
        values: list[float | None] = list(part.logprobs or ())
        tops: list[Mapping[int, float] | None] = list(part.top_logprobs or [{}] * len(ids))
        offsets = self._reply_offsets(ids)
        # Clients that score a prompt ask for one more token, and drop the last entry unseen.
        end = part.result
        if end and end.prompt_logprobs and part.stop_logprobs and end.stop_token is not None:
            ids.append(end.stop_token)
            values.append(part.stop_logprobs[0])
            tops.append(part.stop_logprobs[1])
            offsets.append(self._offset)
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
