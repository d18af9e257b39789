"""Applies a checkpoint's `TokenRules` to the logits of a reply, as transformers does."""

import math
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from qiln.info import TokenRules
from qiln.runner import Floats

Ids = NDArray[np.int64]
_LARGEST_EXPONENT = 40.0  # of the length penalty, which must leave a logit finite


class _Continuations:
    """Amounts for the last tokens of sequences, found by the tokens before them."""

    def __init__(self, sequences: Iterable[tuple[Sequence[int], float]], vocab_size: int) -> None:
        after: dict[tuple[int, ...], dict[int, float]] = {}
        for ids, amount in sequences:
            if ids and 0 <= ids[-1] < vocab_size:
                after.setdefault(tuple(ids[:-1]), {})[ids[-1]] = amount
        self._lengths = sorted({len(start) for start in after})
        self._after = {
            start: (np.fromiter(last, np.int64), np.fromiter(last.values(), np.float32))
            for start, last in after.items()
        }

    def following(self, tokens: Sequence[int]) -> list[tuple[Ids, Floats]]:
        ends = (tuple(tokens[len(tokens) - n :]) for n in self._lengths if n <= len(tokens))
        return [self._after[end] for end in ends if end in self._after]


class Rulebook:
    """The rules as tables, which all the requests of one vocabulary share."""

    def __init__(self, rules: TokenRules, vocab_size: int) -> None:
        def known(ids: Iterable[int | None]) -> Ids:
            return np.array([t for t in ids if t is not None and 0 <= t < vocab_size], np.int64)

        self.rules = rules
        self.biases = _Continuations(rules.sequence_bias, vocab_size)
        words = (*rules.bad_words_ids, *zip(rules.suppress_tokens))
        self.bans = _Continuations(((ids, 0.0) for ids in words), vocab_size)
        self.not_first = known(rules.begin_suppress_tokens)
        self.forced_first = known([rules.forced_bos_token_id])
        others = replace(
            rules, suppress_tokens=(), begin_suppress_tokens=(), bad_words_ids=(), stop_strings=()
        )
        # For one token. None if the rules do more than ban those that they list.
        self.most_banned = len(words) + len(self.not_first) if others == TokenRules() else None

    def reply_to(self, prompt: Sequence[int], stop_ids: Collection[int]) -> "RuledReply":
        return RuledReply(self, prompt, stop_ids)


class RuledReply:
    """The rules as they stand for one reply. They depend on its tokens alone."""

    def __init__(self, book: Rulebook, prompt: Sequence[int], stop_ids: Collection[int]) -> None:
        self._book, self._rules = book, book.rules
        self._tokens, self._start = array("q", prompt), len(prompt)
        self._stops = np.array([*stop_ids], np.int64)

    def accept(self, token: int) -> None:
        self._tokens.append(token)

    def add_biases(self, logits: Floats) -> None:
        """These come before the repetition penalty."""
        for ids, amounts in self._book.biases.following(self._tokens):
            logits[ids] += amounts
        if (reward := self._rules.encoder_repetition_penalty) != 1:
            prompt = np.frombuffer(self._tokens, np.int64, self._start)
            given = logits[prompt]
            logits[prompt] = np.where(given < 0, given / reward, given * reward)

    def favour_ending(self, logits: Floats) -> None:
        start, factor = self._rules.exponential_decay_length_penalty or (0, 1.0)
        if factor != 1 and (beyond := len(self._tokens) - self._start - start) > 0:
            stops = self._known_stops(logits)
            stops = stops[np.isfinite(logits[stops])]
            growth = math.expm1(min(beyond * math.log(factor), _LARGEST_EXPONENT))
            logits[stops] += np.abs(logits[stops]) * growth

    def banned(self, logits: Floats) -> Ids:
        book, rules, count = self._book, self._rules, len(self._tokens)
        forces = rules.forced_bos_token_id is not None and self._start == 1
        if forces and count == 1:
            return np.delete(np.arange(len(logits)), book.forced_first)
        tokens = np.frombuffer(self._tokens, np.int64)
        found = [ids for ids, _ in book.bans.following(self._tokens)]
        found.append(_repeats(tokens, tokens, rules.no_repeat_ngram_size))
        found.append(_repeats(tokens[: self._start], tokens, rules.encoder_no_repeat_ngram_size))
        if count == self._start + forces:
            found.append(book.not_first)
        if count < max(rules.min_length, self._start + rules.min_new_tokens):
            found.append(self._known_stops(logits))
        return np.concatenate(found)

    def _known_stops(self, logits: Floats) -> Ids:
        return self._stops[self._stops < len(logits)]


def _repeats(text: Ids, tokens: Ids, size: int) -> Ids:
    """The tokens that, put after `tokens`, would end a run of `size` that `text` has."""
    if not 0 < size <= len(text):
        return text[:0]
    starts = np.arange(len(text) - size + 1)
    for place, token in enumerate(tokens[len(tokens) - size + 1 :]):
        starts = starts[text[starts + place] == token]
    return text[starts + size - 1]
