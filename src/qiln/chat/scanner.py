"""Reads text that is still arriving.

Its readers are generators, which yield when they need more. So a syntax is written as if the whole
reply were there, takes linear time, and gives the same result wherever the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

_T = TypeVar("_T")
Steps = Generator[None, None, _T]
Sink = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """What began like a call is not one."""


class CutShort(Malformed):
    """The reply ended within a call."""


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.recording: list[str] | None = None  # if a list, it receives all the text that is read
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += count
        if self.recording is not None:
            self.recording.append(text)
        return text

    def peek(self) -> Steps[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Steps[str]:
        if not (yield from self.peek()):
            raise CutShort
        return self.advance(1)

    def sees(self, *literals: str) -> Steps[str]:
        """The first of these that comes next, or an empty text. It stays unread."""
        for literal in literals:
            while not self.ended and self._could_become(literal):
                yield
            if self._text.startswith(literal, self._at):
                return literal
        return ""

    def take(self, *literals: str) -> Steps[str]:
        return self.advance(len((yield from self.sees(*literals))))

    def expect(self, *literals: str) -> Steps[str]:
        """Like `take`, but after any white space, and one of them must come."""
        yield from self.run(SPACE)
        if found := (yield from self.take(*literals)):
            return found
        raise CutShort if any(map(self._could_become, literals)) else Malformed

    def close(self, closer: str) -> Steps[None]:
        """Passes over a closing marker. Models often leave it out, or stop within it."""
        yield from self.run(SPACE)
        if not (yield from self.take(closer)) and self._could_become(closer):
            self.advance(len(self._text) - self._at)

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Steps[None]:
        """Hands on the longest run that a pattern such as `[a-z]*` matches."""
        while True:
            match = characters.match(self._text, self._at)
            if match and match.end() > self._at:
                sink(self.advance(match.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Steps[str]:
        pieces: list[str] = []
        yield from self.stream(characters, pieces.append)
        return "".join(pieces)

    def word(self, characters: re.Pattern[str]) -> Steps[str]:
        """As `run`, but raises `CutShort` if the reply ends there."""
        text = yield from self.run(characters)
        if not (yield from self.peek()):
            raise CutShort
        return text

    def until(self, markers: tuple[str, ...], sink: Sink) -> Steps[str]:
        """Hands on the text before the first marker, and returns that, unread, if any came."""
        whole, begun, longest = _patterns(markers)
        while True:
            text, end = self._text, len(self._text)
            if not self.ended and (tail := begun.search(text, max(self._at, end - longest))):
                end = tail.start()
            found = whole.search(text, self._at)
            if found and found.start() > end:
                found = None
            if count := (found.start() if found else end) - self._at:
                sink(self.advance(count))
            if found or self.ended:
                return found[0] if found else ""
            yield

    def _could_become(self, literal: str) -> bool:
        unread = len(self._text) - self._at
        return unread < len(literal) and literal.startswith(self._text[self._at :])


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For any of the markers, and for the beginning of one at the end of a text."""
    starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), max(map(len, markers), default=0)
