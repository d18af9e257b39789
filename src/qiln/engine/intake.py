"""Checks a prompt and its settings in the caller's thread, so the engine sees only sound ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import index
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any

from qiln.engine.grammar import Constraint, Grammars
from qiln.engine.request import LoadedAdapter, Request
from qiln.engine.sampling import Sampling
from qiln.errors import RequestError
from qiln.runner import Floats, Limits

if TYPE_CHECKING:
    from qiln.tokenizer.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages

# No real text packs this many characters into each token, and tokenising it would take long.
_MAX_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True, slots=True)
class ValidatedRequest:
    """A request that has passed every check, and holds nothing costly yet."""

    prompt: list[int]
    sampling: Sampling
    adapter: LoadedAdapter | None


class Intake:
    def __init__(
        self, tokenizer: "Tokenizer | None", limits: Limits, stop_ids: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._limits = limits
        self._stop_ids = stop_ids
        self._grammars = Grammars(tokenizer, limits.vocab_size, stop_ids)

    def check(
        self, prompt: Prompt, sampling: Sampling, adapter: LoadedAdapter | None
    ) -> ValidatedRequest:
        if not isinstance(sampling, Sampling):
            raise RequestError(f"settings must be a Sampling(...), not {brief(sampling)}")
        self._check_ids("logit_bias", sampling.logit_bias or ())
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        if sampling.stop:
            sampling = self._with_special_stops(sampling)
        ids = self._encode(prompt)
        if not ids:
            raise RequestError("the prompt is empty; give at least one token")
        if len(ids) > self._limits.ctx_len:
            raise self._too_long(f"{len(ids)} tokens")
        self._check_ids("the prompt", ids)
        self._constraint(sampling)
        return ValidatedRequest(ids, sampling, adapter)

    def start(
        self, request: ValidatedRequest, streamed: bool, logits_out: Floats | None = None
    ) -> Request:
        return Request(
            request.prompt,
            request.sampling,
            ctx_len=self._limits.ctx_len,
            stop_ids=self._stop_ids,
            adapter=request.adapter,
            decode=self._tokenizer.decode if self._tokenizer else None,
            constraint=self._constraint(request.sampling),
            streamed=streamed,
            logits_out=logits_out,
        )

    def tokenizer_for(self, what: str) -> "Tokenizer":
        if self._tokenizer is None:
            raise RequestError(
                f"{what} needs a tokenizer, and this model has none; "
                "use token ids, or pass tokenizer="
            )
        return self._tokenizer

    def _with_special_stops(self, sampling: Sampling) -> Sampling:
        """Text leaves special tokens out, so a stop string that is one must stop at its id."""
        special = self.tokenizer_for("a stop string").special_ids
        ids = [special[stop] for stop in sampling.stop if stop in special]
        return (
            replace(sampling, stop_token_ids=[*sampling.stop_token_ids, *ids]) if ids else sampling
        )

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._encode_text(prompt, add_special=True)
        if hasattr(prompt, "tolist"):  # numpy or torch
            prompt = prompt.tolist()
        if isinstance(prompt, Sequence) and not isinstance(prompt, bytes | bytearray):
            if prompt and isinstance(prompt[0], Mapping):
                text = self.tokenizer_for("a conversation").render_chat(prompt)
                return self._encode_text(text, add_special=False)
            try:
                if bool not in map(type, prompt):
                    return list(map(index, prompt))
            except TypeError:
                pass
        raise RequestError(
            f"a prompt is a text, a list of token ids or a list of messages, not {brief(prompt)}"
        )

    def _encode_text(self, text: str, add_special: bool) -> list[int]:
        if len(text) > self._limits.ctx_len * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text)} characters")
        return self.tokenizer_for("a text prompt").encode(text, add_special) if text else []

    def _check_ids(self, what: str, ids: Iterable[int]) -> None:
        size = self._limits.vocab_size
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise RequestError(
                    f"{what} has token id {brief(token)}; this model's run from 0 to {size - 1}"
                )

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"the prompt has {size}, but the context holds {self._limits.ctx_len} tokens; "
            "shorten it, or raise ctx_len"
        )

    def _constraint(self, sampling: Sampling) -> Constraint | None:
        if sampling.json_schema is None and sampling.regex is None:
            return None
        return self._grammars.start(sampling.json_schema, sampling.regex)


def one_each(what: str, given: Any, count: int) -> Sequence[Any]:
    """A setting for each prompt, from a list of them or from one for all."""
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"{count} prompts came with {len(given)} {what}; give one, or one each")
    return given


def list_prompts(prompts: Any) -> list[Prompt]:
    """A lone text, list of token ids or conversation counts as one prompt."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]  # type: ignore[list-item]
    listed = list(prompts)
    if listed and (isinstance(listed[0], Mapping) or not isinstance(listed[0], Iterable)):
        return [listed]
    return listed
