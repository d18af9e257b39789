"""The reply to a conversation, from its tokens: its text, its parts, and where it ends."""

from collections.abc import Sequence

from qiln.chat.conversation import Turn
from qiln.chat.parser import ReplyParser
from qiln.chat.reply import Part, Reply
from qiln.chat.syntax import Expectation
from qiln.engine.sampling.grammar import Grammars
from qiln.engine.sampling.settings import Sampling
from qiln.engine.sampling.steering import Steering
from qiln.tokenizer.detokenizer import Detokenizer
from qiln.tokenizer.stop_strings import StopStrings
from qiln.tokenizer.tokenizer import Tokenizer


class ReplyReader:
    """Stands in for `ReplyText`. Stop strings end the answer, never reasoning or a call."""

    def __init__(
        self,
        turn: Turn,
        prompt: Sequence[int],
        sampling: Sampling,
        tokenizer: Tokenizer,
        grammars: Grammars,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt)
        syntax = turn.syntax
        self._markers = {token: text for text, token in grammars.markers(syntax).items()}
        self._ends = {tokenizer.special_ids.get(text) for text in syntax.ends if turn.tools}
        self._ended = False
        self._unstoppable = sampling.min_tokens
        self._stops = self._answer_stops = _stop_strings(sampling.stop)
        # A caller who names a marker means it to count wherever it comes.
        named = [stop for stop in sampling.stop if stop.strip() in syntax.markers.split("\0")]
        self._markup_stops = _stop_strings([stop for stop in named if stop.strip()])

        answer = grammars.for_turn(turn, sampling)
        formatted = sampling.is_structured
        # A grammar leaves room for reasoning only if the template or the vocabulary shows it.
        known = [
            each
            for each in (turn.may_open if answer else ())
            if turn.shows_reasoning or len(grammars.spell(each.closer, syntax)) == 1
        ]
        expected = Expectation(
            turn.opened,
            may_reason=bool(known) or not (formatted or turn.required),
            enforced=answer is not None,
            verbatim=formatted,
        )
        self._parser = ReplyParser(syntax, turn.tools, expected, turn.single)
        budget = 0 if turn.reasoning_off else sampling.reasoning_budget
        self.has_grammar = answer is not None
        self.constraint = None
        if answer is not None or budget is not None:
            self.constraint = Steering(
                syntax, self._parser, answer, known[0] if known else None, budget, grammars
            )

    @property
    def stopped(self) -> bool:
        found = self._stops is not None and self._stops.found
        return found or self._ended or self._parser.output.done

    def push(self, token: int) -> str:
        """The text that can be given out now. As in any text, special tokens are left out."""
        text = self._detokenizer.push(token)
        self._unstoppable -= 1
        marker = self._markers.get(token, "")
        wanted = self._answer_stops if self._parser.output.answering else self._markup_stops
        if self._stops is not wanted:
            text, self._stops = self._release() + text, wanted
        if marker:
            text = self._release() + text
        elif self._stops and self._unstoppable < 0:
            text = self._stops.push(text)
        self._parser.feed(text + marker)
        self._ended = token in self._ends and not self._parser.output.thinking
        return text

    def finish(self) -> str:
        """The text that was held back."""
        held = self._release()
        self._parser.feed(held)
        return held

    def reply(self, cut: bool) -> Reply:
        """After `finish`."""
        return self._parser.finish(cut)

    def take_parts(self) -> list[Part]:
        return self._parser.take()

    def _release(self) -> str:
        if self._stops is None:
            return ""
        held, self._stops.held = self._stops.held, ""
        return held


def _stop_strings(stops: Sequence[str]) -> StopStrings | None:
    return StopStrings(stops) if stops else None
