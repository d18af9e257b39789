"""One request as it runs: it takes logits, and gives pieces and a result."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from qiln.engine.requests.intake import Intake
from qiln.engine.requests.reply_text import ReplyText
from qiln.engine.results import Alternatives, FinishReason, Piece, Result, Timings
from qiln.engine.sampling.sampler import Sampler, score
from qiln.engine.sampling.settings import Sampling
from qiln.engine.sampling.token_sets import StopTokens
from qiln.engine.sequence import SequenceState
from qiln.errors import RequestError
from qiln.info import PoolingInfo
from qiln.prompt import Made, Prompt, Source
from qiln.runner import BASE_MODEL, Chunk, Floats

if TYPE_CHECKING:
    from qiln.engine.requests.reply_reader import ReplyReader
    from qiln.engine.requests.taps import Taps
    from qiln.engine.sampling.grammar import Guide
    from qiln.engine.sampling.rules import Rulebook
    from qiln.lora import Adapter
    from qiln.tokenizer.tokenizer import Tokenizer

_List = TypeVar("_List", bound=list[Any])

# Beyond this many unread pieces, what follows waits to be given as one.
MAX_UNREAD_PIECES = 128


@dataclass(frozen=True, eq=False, repr=False)
class LoadedAdapter:
    """The weights stay in the runner for as long as a name or a request refers to this."""

    id: int
    digest: str
    intake: Intake | None = None  # if it has its own tokenizer, stop tokens or vocabulary
    labels: int | None = None  # if it is a classifier
    pooling: PoolingInfo | None = None  # in place of the model's, for its labels or its prompts
    # What it has for the model's other graphs, by name. None: it is in the package, under `id`.
    parts: "Mapping[str, Adapter] | None" = None
    head: Callable[[Floats], Floats] | None = None  # makes its labels' scores of the base's vector


class Request(SequenceState):
    def __init__(
        self,
        prompt: Prompt,
        sampling: Sampling,
        *,
        ctx_len: int,
        vocab_size: int | None = None,
        stop_ids: Collection[int] = (),
        special_stops: Collection[int] = (),
        rulebook: "Rulebook | None" = None,
        adapter: LoadedAdapter | None = None,
        tokenizer: "Tokenizer | None" = None,
        constraint: "Guide | None" = None,
        reader: "ReplyReader | None" = None,
        streamed: bool = False,
        logits_out: Floats | None = None,
        taps: "Taps | None" = None,
    ) -> None:
        """`logits_out`, if given, receives the logits of every position of the prompt."""
        super().__init__(
            prompt,
            min(len(prompt.tokens) + sampling.token_limit, ctx_len),
            adapter=adapter.id if adapter else BASE_MODEL,
            adapter_digest=adapter.digest if adapter else "",
            all_logits=sampling.prompt_logprobs is not None or logits_out is not None,
        )
        self.streamed = streamed
        self.unread: Callable[[], int] = int  # the pieces that the caller has yet to read
        self.vocab_size = vocab_size  # a step's rows are as wide as its widest adapter's
        self.finish_reason: FinishReason | None = None
        if self.max_length == self.prompt_length and sampling.prompt_logprobs is None:
            self.finish_reason = "length" if logits_out is None and taps is None else None
        self.taps = taps
        if taps and taps.first is not None:
            self.wants_logits_from = min(self.wants_logits_from, taps.first)
        self.lease = adapter  # keeps those weights loaded, whatever happens to their name
        self._logits_out = logits_out

        # A grammar offers the model's stop tokens only as a way to end.
        has_grammar = reader.has_grammar if reader else constraint
        own_stops = () if sampling.ignore_eos and not has_grammar else stop_ids
        self._own_stops = {*own_stops, *special_stops}
        self._given_stops = StopTokens.parse(sampling.stop_token_ids).members
        self.sampler = Sampler(
            sampling,
            prompt.tokens,
            reader.constraint if reader else constraint,
            self._own_stops,
            rulebook,
        )
        self._stop_token: int | None = None
        self._stop_logprobs: tuple[float, Alternatives] | None = None
        self._reader = reader
        self._text = reader or (
            tokenizer and ReplyText(tokenizer, prompt.continued, sampling.stop, sampling.min_tokens)
        )
        self._texts: list[str] = []

        self._alternatives = max(sampling.logprobs or 0, sampling.top_logprobs)
        self._prompt_alternatives = sampling.prompt_logprobs or 0
        self._scores_output = sampling.logprobs is not None or self._alternatives > 0
        self._scores_prompt = sampling.prompt_logprobs is not None
        if not (self._scores_output or self._scores_prompt or taps) and logits_out is None:
            self.top_k = self.sampler.logits_needed
        self._logprobs: list[float] = []
        self._top: list[Alternatives] = []
        self._prompt_logprobs: list[float | None] = [None]
        self._prompt_top: list[Alternatives | None] = [None]

        self._sent_tokens = self._sent_texts = 0
        self._submitted = perf_counter()
        self.reused = 0  # what the prefix cache had supplied by its first step
        self.started: float | None = None
        self._first_token: float | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def watched(self) -> bool:
        return self.streamed and self.unread() < MAX_UNREAD_PIECES

    def record(self, chunk: Chunk, rows: Floats) -> int:
        """Takes a chunk's logits, and returns up to where its KV is right.

        That is short of its end when it held a draft that turned out wrong.
        """
        end = chunk.start + len(chunk.tokens)
        first = end - len(rows)
        rows = rows[:, : self.vocab_size]
        if self._logits_out is not None:
            check_finite(rows, "logits")
            self._logits_out[first:end] = rows
        if self.taps:
            self.taps.note_logits(first, rows)
        for position in range(first, end):
            row, following = rows[position - first], position + 1
            if following < len(self.tokens):
                self._score_prompt(row, self.tokens[following])
                continue
            self._generate(row, position)
            if self.finish_reason or following == end:
                return following
            if chunk.tokens[following - chunk.start] != self.tokens[following]:
                return following
        return end

    def take_rows(self, rows: Mapping[Source, Made]) -> None:
        """The rows of its spans are ready. If they are all that it wants, it finishes."""

    def take_piece(self) -> Piece | None:
        """What the caller has not yet been given, if it is time to give it."""
        sent = self._sent_tokens
        if not self.finish_reason and not (self.watched and self.generated > sent):
            return None
        result = self._result(self.finish_reason) if self.finish_reason else None
        with_prompt = self._scores_prompt and not sent
        piece = Piece(
            "".join(self._texts[self._sent_texts :]),
            self.tokens[self.prompt_length + sent :],
            _kept(self._logprobs[sent:], self._scores_output),
            _kept(self._top[sent:], self._alternatives),
            _kept(self._prompt_logprobs, with_prompt),
            _kept(self._prompt_top, with_prompt and self._prompt_alternatives),
            result,
            self._reader.take_parts() if self._reader else (),
            self._stop_logprobs,
            self.reused,
        )
        self._sent_tokens, self._sent_texts = self.generated, len(self._texts)
        return piece

    def _score_prompt(self, row: Floats, token: int) -> None:
        if self._scores_prompt:
            logprob, top = score(row, token, self._prompt_alternatives)
            self._prompt_logprobs.append(logprob)
            self._prompt_top.append(top)

    def _generate(self, row: Floats, position: int) -> None:
        if len(self.tokens) == self.max_length:  # only the prompt's logits were wanted
            self.finish_reason = "length"
            return
        needs_copy = self._scores_output and self.sampler.adjusts  # picking changes the row
        token = self.sampler.pick(row.copy() if needs_copy else row, position)
        if self._first_token is None:
            self._first_token = perf_counter()
        if token in self._own_stops or token in self._given_stops:
            self.finish_reason, self._stop_token = "stop", token
            if self._scores_output:
                self._stop_logprobs = score(row, token, self._alternatives)
            return
        if self._scores_output:
            logprob, top = score(row, token, self._alternatives)
            self._logprobs.append(logprob)
            self._top.append(top)
        self.tokens.append(token)
        if self._text:  # even if nobody watches: a long reply all at once would stall the others
            self._texts.append(self._text.push(token))
        if (self._text and self._text.stopped) or self.sampler.finished:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def _result(self, reason: FinishReason) -> Result:
        token_ids = self.tokens[self.prompt_length :]
        if self._text:
            self._texts.append(self._text.finish())
        result = Result(
            "".join(self._texts),
            token_ids,
            reason,
            self._stop_token,
            len(self.prompt.text_ids) if self.prompt.source else self.prompt_length,
            self.reused,
            self._timings(),
            _kept(self._logprobs, self._scores_output),
            _kept(self._top, self._alternatives),
            _kept(self._prompt_logprobs, self._scores_prompt),
            _kept(self._prompt_top, self._prompt_alternatives),
        )
        if self._reader is None:
            return result
        reply = self._reader.reply(cut=reason != "stop")
        return replace(
            result, content=reply.content, reasoning=reply.reasoning, tool_calls=reply.tool_calls
        )

    def _timings(self) -> Timings:
        now = perf_counter()
        first = self._first_token or now
        later_tokens = self.generated + (self._stop_token is not None) - 1
        return Timings(
            queued=(self.started or now) - self._submitted,
            first_token=first - self._submitted,
            total=now - self._submitted,
            decode_rate=later_tokens / (now - first) if later_tokens > 0 else 0.0,
        )


def check_finite(rows: Floats, what: str) -> None:
    if not np.isfinite(rows).all():
        raise RequestError(f"the {what} are not finite; try kv='float32', or check the weights")


def _kept(values: _List, wanted: int) -> _List | None:
    return values if wanted else None
