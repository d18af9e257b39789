"""A reply's text, from its tokens."""

from collections.abc import Sequence

from qiln.tokenizer.detokenizer import Detokenizer
from qiln.tokenizer.stop_strings import StopStrings
from qiln.tokenizer.tokenizer import Tokenizer


class ReplyText:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], min_tokens: int
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stops = StopStrings(stops) if stops else None
        self._unstoppable = min_tokens

    @property
    def stopped(self) -> bool:
        return self._stops is not None and self._stops.found

    def push(self, token: int) -> str:
        """The text that can be given out now."""
        text = self._detokenizer.push(token)
        self._unstoppable -= 1
        return self._stops.push(text) if self._stops and self._unstoppable < 0 else text

    def finish(self) -> str:
        """The text that was held back."""
        return self._stops.held if self._stops else ""
