"""Keeps stop strings out of a text that arrives in pieces."""

from collections.abc import Sequence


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
