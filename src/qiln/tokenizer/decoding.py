"""From tokens to text, as they arrive: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_BROKEN = "\ufffd"  # what the bytes of an unfinished character decode to
_MAX_CHARACTER_BYTES = 4
_MAX_CONTEXT = 8


class Detokenizer:
    """Decodes new tokens together with a few before them, which settles spaces and split bytes.

    A character that is still unfinished when the tokens end is never given out.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window: list[int] = []
        self._given = 0  # characters of the window's text
        # Token ids may end within a character, which the reply then completes.
        for end in range(len(prompt), max(len(prompt) - _MAX_CHARACTER_BYTES, 0), -1):
            if context := _context(decode, prompt, end):
                self._window, self._given = [*context, *prompt[end:]], len(decode(context))
                break
        self._context_length = len(self._window)
        self._context_text = decode(self._window)
        self._given = max(self._given, len(self._context_text.rstrip(_BROKEN)))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_BROKEN)
        if whole.startswith(self._context_text):  # the prompt's broken bytes stay the prompt's
            self._given = max(self._given, len(self._context_text))
        fresh = whole[self._given :]
        self._given += len(fresh)
        if fresh and whole == text:
            self._slide()
        return fresh

    def finish(self, tokens: Sequence[int]) -> str:
        """The text that pushing all of these would give, mostly from a single decode."""
        text = self._decode([*self._window, *tokens])
        if _BROKEN in text:
            return "".join(map(self.push, tokens))
        return text[self._given :]

    def _slide(self) -> None:
        recent = self._window[self._context_length :]
        text = self._decode(recent)
        if _BROKEN in text:  # its first character began in the context, or is damaged
            recent = _context(self._decode, self._window, len(self._window))
            text = self._decode(recent)
        self._window, self._context_length = recent, len(recent)
        self._context_text, self._given = text, len(text)


def _context(decode: Decode, tokens: Sequence[int], end: int) -> list[int]:
    """The shortest ending of `tokens[:end]` that is whole characters; empty if none is short."""
    for start in range(end - 1, max(end - _MAX_CONTEXT, 0) - 1, -1):
        if _BROKEN not in decode(tokens[start:end]):
            return list(tokens[start:end])
    return []


class StopStrings:
    """Holds text back for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def push(self, fresh: str) -> str:
        text = self.held + fresh
        hits = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            self.held, self.found = "", True
            return text[: min(hits)]
        safe = min(_partial_match(text, stop) for stop in self._stops)
        self.held = text[safe:]
        return text[:safe]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; len(text) if none does."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
