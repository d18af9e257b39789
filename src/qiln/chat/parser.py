"""Parses a reply, as it streams, into reasoning, text and calls."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qiln.chat.output import Output
from qiln.chat.reply import Part, Reasoning, Reply
from qiln.chat.scanner import Scanner
from qiln.chat.syntax import Expectation, Syntax
from qiln.chat.syntaxes import DEFAULT, syntax_named
from qiln.chat.tools import Tool, read_tools


class ReplyParser:
    def __init__(
        self, syntax: Syntax, tools: Mapping[str, Tool], expected: Expectation, single: bool = False
    ) -> None:
        self._scan = Scanner()
        self.output = Output(self._scan, tools, syntax.trims, single)
        self.output.thinking = expected.opened
        self._steps = syntax.read(self._scan, self.output, expected)
        self._given = 0
        self._closing = ("", "")  # the latest text of the reasoning, and its closer

    def feed(self, text: str) -> None:
        if reasoning := self.output.thinking:
            self._closing = (self._closing[0][-len(reasoning.closer) :] + text, reasoning.closer)
        self._scan.feed(text)
        next(self._steps, None)

    def finish(self, cut: bool) -> Reply:
        """A call that the model left unfinished stays text; one that a limit `cut` is dropped."""
        self._scan.ended, self.output.cut = True, cut
        next(self._steps, None)
        self.output.finish()
        return Reply.of(self.output.parts)

    def since_reasoning(self) -> str:
        """What followed the closer, in the piece of text that closed the reasoning."""
        text, closer = self._closing
        return text.partition(closer)[2].lstrip() if closer else ""

    def take(self) -> list[Part]:
        """The parts that are new since the last time."""
        parts = self.output.parts[self._given : self.output.withheld_from]
        self._given += len(parts)
        return parts


def opened_by(prompt: str, syntax: Syntax) -> Reasoning | None:
    """Only the prompt's very end counts, as a user's text may hold a marker too."""
    ending = prompt.rstrip()
    return next((each for each in syntax.reasonings if ending.endswith(each.opener.strip())), None)


def parse_reply(
    pieces: str | Iterable[str],
    format: str = DEFAULT,
    tools: Sequence[Mapping[str, Any]] | None = None,
    prompt: str = "",
) -> Reply:
    """The server's own parser. `pieces` may split the text anywhere, and holds its special tokens.

    Only calls of `tools` are read. The end of `prompt` tells whether reasoning has been opened.
    """
    syntax = syntax_named(format)
    parser = ReplyParser(syntax, read_tools(tools or ()), Expectation(opened_by(prompt, syntax)))
    for piece in [pieces] if isinstance(pieces, str) else pieces:
        parser.feed(piece)
    return parser.finish(cut=True)
