"""Prompt lookup: guess that the text goes on as it did when its last tokens last appeared."""

from collections.abc import Mapping

from qiln.engine.requests.request import Request
from qiln.engine.speculation.speculator import Drafter, HitRate

_LONGEST_KEY = 3
_READ_AT_ONCE = 2048
# The chance of a right guess after a match of 1, 2-3, 4-7, 8-15, and more tokens.
_PRIORS = (0.15, 0.35, 0.6, 0.8, 0.9)
_LONG_MATCH = 2 ** (len(_PRIORS) - 1)
_PASSAGE = 4  # a match this long is being copied
_EDIT = 6  # the most tokens that a small edit adds or skips
_REJOINED = 8  # the match that rejoining a passage is as good as


class _Matcher:
    """Follows one sequence. Every token tests a guess, so hit rates are learnt at no cost."""

    def __init__(self) -> None:
        self.source = 0  # the position whose token is the next guess
        self.matched = 0  # how many tokens before `source` equal the last ones; 0: no guess
        self._after: dict[tuple[int, ...], int] = {}  # the position after a run of tokens
        self._read = 0
        self._left_at = self._left_when = 0  # the source and the end when a passage was left
        self._rates = [HitRate(prior) for prior in _PRIORS]

    def rate(self, matched: int) -> HitRate:
        return self._rates[min(matched, _LONG_MATCH).bit_length() - 1]

    def follow(self, tokens: list[int], prompt_length: int) -> bool:
        """Returns whether it has caught up, which after a long prompt takes several calls."""
        last = min(len(tokens), self._read + _READ_AT_ONCE)
        for end in range(self._read + 1, last + 1):
            if self.matched:
                hit = tokens[self.source] == tokens[end - 1]
                self.rate(self.matched).note(hit)
                if not hit and self.matched >= _PASSAGE:
                    self._left_at, self._left_when = self.source, end
                self.source, self.matched = (self.source + 1, self.matched + 1) if hit else (0, 0)
            if self.matched < _REJOINED and self._left_when and end - self._left_when < _EDIT:
                self._rejoin(tokens, end)
            for length in range(min(_LONGEST_KEY, end), 0, -1):
                key = tuple(tokens[end - length : end])
                if end >= prompt_length and length > self.matched and key in self._after:
                    self.source = self._after[key]
                    self.matched = _match_length(tokens, self.source, end)
                self._after[key] = end
        self._read = last
        return last == len(tokens)

    def _rejoin(self, tokens: list[int], end: int) -> None:
        """After a small edit, a copied passage goes on near where it was left."""
        ahead = tokens[self._left_at : min(self._left_at + _EDIT, end - 1)]
        if tokens[end - 1] in ahead:
            self.source = self._left_at + ahead.index(tokens[end - 1]) + 1
            self.matched, self._left_when = _REJOINED, 0


def _match_length(tokens: list[int], source: int, end: int) -> int:
    most = min(source, _LONG_MATCH)
    return next((n for n in range(most) if tokens[source - 1 - n] != tokens[end - 1 - n]), most)


class LookupDrafter(Drafter):
    cost = 0.0

    def __init__(self) -> None:
        self._matchers: dict[Request, _Matcher] = {}

    def chances(self, request: Request, most: int) -> list[float]:
        if request not in self._matchers:
            self._matchers[request] = _Matcher()
        matcher = self._matchers[request]
        if not matcher.follow(request.tokens, request.prompt_length) or not matcher.matched:
            return []
        return [matcher.rate(matcher.matched + ahead).chance for ahead in range(most)]

    def guess(self, lengths: Mapping[Request, int]) -> dict[Request, list[int]]:
        drafts = {}
        for request, length in lengths.items():
            source = self._matchers[request].source
            copied = request.tokens[source : source + length]
            drafts[request] = (copied * length)[:length]  # a short period repeats
        return drafts

    def forget(self, request: Request) -> None:
        self._matchers.pop(request, None)
