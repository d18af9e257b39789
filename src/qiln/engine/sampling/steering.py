"""Holds a reply to its grammar once its reasoning is over, and ends that reasoning on budget."""

from collections import deque
from functools import partial

import numpy as np

from qiln.chat.parser import ReplyParser
from qiln.chat.reply import Reasoning
from qiln.chat.syntax import Syntax
from qiln.engine.sampling.grammar import Constraint, Grammars
from qiln.runner import Floats

_GAPS = ("\n", "\n\n")  # which templates put between reasoning and the answer
_MOST_GAPS = 2


class Steering:
    """A constraint. Whether the model is reasoning is for the parser to say."""

    def __init__(
        self,
        syntax: Syntax,
        parser: ReplyParser,
        answer: Constraint | None,
        may_open: Reasoning | None,
        budget: int | None,
        grammars: Grammars,
    ) -> None:
        self._parser, self._grammars = parser, grammars
        self._unused, self._answer = answer, answer and answer.copy()
        self._budget = budget
        self._spell = partial(grammars.spell, syntax=syntax)
        self._thinking = False
        self._forced: list[int] = []
        # At first the grammar's tokens are allowed, and also the next of those that open reasoning.
        self._opener = self._spell(may_open.opener) if may_open else []
        self._fits = True  # the grammar takes the opener's tokens so far
        self._gaps: list[int] = []
        self._gaps_left = 0
        self._reopener: list[int] = []
        self._latest: deque[int] = deque(maxlen=0)  # as many as come before the reopener's last

    @property
    def finished(self) -> bool:
        return self._answer is not None and self._answer.finished and not self._opener

    def mask(self, logits: Floats) -> None:
        self._follow_parser()
        if self._forced:
            logits.fill(-np.inf)
            logits[self._forced[0]] = 0
        elif self._answer is None:
            if self._reopener and list(self._latest) == self._reopener[:-1]:
                logits[self._reopener[-1]] = -np.inf
        elif self._thinking:
            logits[self._grammars.stop_ids] = -np.inf  # the answer is yet to come
        else:
            others = self._opener[:1] + (self._gaps if self._gaps_left else [])
            kept = logits[others]
            if self._fits:
                self._answer.mask(logits)
            else:
                logits.fill(-np.inf)
            logits[others] = kept

    def accept(self, token: int) -> None:
        self._latest.append(token)
        if self._forced:
            del self._forced[0]
        elif self._thinking:
            self._budget = self._budget and self._budget - 1
        elif self._gaps_left and token in self._gaps:
            self._gaps_left -= 1
        elif self._answer is not None:
            opening = self._opener[:1] == [token]
            self._opener, self._gaps_left = self._opener[1:] if opening else [], 0
            self._fits = not opening or (self._fits and self._answer.allows(token))
            if self._fits:
                self._answer.accept(token)

    def _follow_parser(self) -> None:
        output = self._parser.output
        was_thinking, self._thinking = self._thinking, output.thinking is not None
        if reasoning := output.thinking:
            self._reasoning = reasoning
            if not was_thinking:
                self._answer = self._unused and self._unused.copy()
                self._opener, self._fits = [], True
            if self._budget == 0 and not self._forced:
                self._forced = self._spell(reasoning.closer)
                # Where reasoning is a message like any other, the model could begin another. It
                # is stopped at the word that would make it one, before the header's last marker.
                if reasoning.resume:
                    self._reopener = self._spell(reasoning.opener.rpartition("<|")[0])
                    self._latest = deque(maxlen=max(len(self._reopener) - 1, 0))
        elif was_thinking and self._answer is not None:
            self._forced += self._spell(self._reasoning.resume)
            if begun := self._parser.since_reasoning():  # in the token that closed it
                for token in self._spell(begun):
                    self._answer.accept(token)
            elif not self._reasoning.resume:
                self._gaps = [ids[0] for ids in map(self._spell, _GAPS) if len(ids) == 1]
                self._gaps_left = _MOST_GAPS
