"""Zero-shot labels from a model that generates: how likely each is as the whole of its answer."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import takewhile

import numpy as np

from qiln import _native
from qiln.chat.conversation import Chat, prepare_turn
from qiln.engine.requests.intake import PromptTooLong
from qiln.engine.requests.pooled import PooledInput
from qiln.engine.requests.request import LoadedAdapter, check_finite
from qiln.errors import RequestError
from qiln.llm.classify import probabilities
from qiln.llm.pooled import PooledJob, Pooler
from qiln.prompt import Prompt
from qiln.runner import Floats

# The labels come before the text, so that the prefix cache serves them to every text.
_QUESTION = "Which of these is the message about: {}? Answer with just that.\n\nMessage: "
_OPENING, _CLOSINGS = 'The message is about "', ('"', '".', '",', '."')
_NO_TEXTS = ("N/A", "")
_EVEN_SHARE = 0.02  # bounds the correction, which must not overrule a model that is sure
_MOST_CHARACTERS = 32  # for each token of the context: no more of a text is read, if it may be cut


class ReplyScorer:
    """With the caller's own `prompt`, a label is the whole reply, and nothing is corrected."""

    def __init__(
        self, pooler: Pooler, adapter: str | None, labels: Sequence[str], prompt: str | None
    ) -> None:
        if not isinstance(prompt, str | None):
            raise RequestError("give prompt as a text")
        self._intake = pooler.requests.intake_for(adapter)
        self._tokenizer = self._intake.tokenizer_for("classifying by labels")
        self._labels, self.rows = labels, len(labels)
        self._bias = np.zeros(len(labels), np.float32)
        has_template = self._tokenizer.has_chat_template
        if prompt is None:
            self._before, self._opening = _QUESTION.format(", ".join(labels)), _OPENING
            self._ends = self._end_tokens(_CLOSINGS)
            self._bias = self._own_bias(pooler, pooler.requests.adapters.get(adapter))
        else:
            self._before, self._opening = prompt, ""
            self._ends = self._end_tokens(() if has_template else ["\n"])

    def inputs(self, text: str, adapter: LoadedAdapter | None, truncate: bool) -> list[PooledInput]:
        limit = self._intake.ctx_len
        text = text[: limit * _MOST_CHARACTERS] if truncate else text
        if not truncate and self._tokenizer.far_exceeds(text, limit):
            raise self._too_long()
        asked, replies = self._tokens(text)
        while (excess := max(map(len, replies)) - limit) > 0:
            offsets = self._tokenizer.backend.encode(text, add_special_tokens=False).offsets
            if not truncate or excess >= len(offsets):
                raise self._too_long()
            text = text[: min(offsets[-excess][0], len(text) - 1)]
            asked, replies = self._tokens(text)
        # A label's first letters can join the prompt's last token, which is then scored too.
        columns = zip(asked, *replies, strict=False)
        shared = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))
        if not shared:
            raise RequestError("the text is empty; give one")
        return [
            PooledInput(
                Prompt(self._intake.read_ids(tokens)),
                self._intake.vocab_size,
                adapter,
                partial(_log_probability, tokens[shared:], self._ends),
                first_row=shared - 1,
            )
            for tokens in replies
        ]

    def logits(self, rows: Sequence[Floats]) -> Floats:
        return np.concatenate(rows) - self._bias

    def _own_bias(self, pooler: Pooler, adapter: LoadedAdapter | None) -> Floats:
        """What it answers when there is no text. A small model takes the first label for any."""
        asked = [each for text in _NO_TEXTS for each in self.inputs(text, adapter, False)]
        with closing(pooler.requests.feed(asked, self)) as running:
            rows = [PooledJob.row(each.result()) for each in running]
        scores = np.concatenate(rows).reshape(-1, self.rows).mean(axis=0)
        return np.log((1 - _EVEN_SHARE) * probabilities(scores) + _EVEN_SHARE / self.rows)

    def _end_tokens(self, texts: Sequence[str]) -> list[int]:
        """The stop tokens, and the last token of each of these texts, after a word."""
        encode = partial(self._tokenizer.encode, add_special=False)
        word = len(encode("a"))
        found = (token for text in texts for token in encode(f"a{text}")[word:][-1:])
        return sorted({*self._intake.stop_ids, *found})

    def _tokens(self, text: str) -> tuple[list[int], list[list[int]]]:
        """Of the prompt, and of the prompt with each label."""
        tokenizer, asked = self._tokenizer, self._before + text
        if tokenizer.has_chat_template:
            # Continuing a reply puts the label where an answer stands, after any reasoning.
            reply = {"role": "assistant", "content": self._opening}
            turns = [{"role": "user", "content": asked}, reply]
            chat = Chat(turns, reasoning_effort="none", continue_final_message=True)
            asked = prepare_turn(chat, tokenizer).prompt
        elif self._opening:
            asked += f"\n{self._opening}"
        encode = partial(tokenizer.encode, add_special=not tokenizer.has_chat_template)
        return encode(asked), [encode(asked + label) for label in self._labels]

    def _too_long(self) -> PromptTooLong:
        return PromptTooLong(
            f"the text and its labels exceed the context of {self._intake.ctx_len} tokens; "
            "shorten them, raise ctx_len, or ask for truncation (truncate)"
        )


def _log_probability(tokens: Sequence[int], ends: Sequence[int], rows: Floats) -> Floats:
    """Of these tokens and then any end, or else a label would beat each that begins with it."""
    check_finite(rows, "logits")
    chosen = [float(row[token]) for row, token in zip(rows, tokens, strict=False)]
    if ends:
        chosen.append(_native.log_sum_exp(rows[-1][list(ends)]))
    totals = map(_native.log_sum_exp, rows[: len(chosen)])
    return np.array([sum(chosen) - sum(totals)], np.float32)
