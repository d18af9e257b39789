"""What a syntax says about itself: how its calls are read, written and enforced."""

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

from qiln.chat.json_calls import read_json_calls
from qiln.chat.output import Output
from qiln.chat.reply import Reasoning, ToolCall
from qiln.chat.scanner import SPACE, Scanner, Steps
from qiln.chat.tools import Tool
from qiln.chat.values import to_json

if TYPE_CHECKING:
    from qiln.chat.rules import Rules

_NEWLINES = re.compile(r"\n*")


THINK = Reasoning("<think>", "</think>")


@dataclass(eq=False, repr=False)
class Expectation:
    """What is known of a reply before it begins."""

    opened: Reasoning | None = None  # by the prompt
    may_reason: bool = True
    enforced: bool = False  # a grammar holds the calls, so only its form of them counts
    verbatim: bool = False  # a grammar holds the answer, so no marker within it counts


class Syntax:
    """Reasoning, and then text amid which a marker opens calls. By default those are JSON."""

    name: str
    opener: str
    closer = ""
    other_openers: tuple[str, ...] = ()
    first_openers: tuple[str, ...] = ()  # these open a call only at the start of the answer
    ignored: tuple[str, ...] = ()
    inner: tuple[str, ...] = ()  # any other markers, which may be special tokens
    ends: tuple[str, ...] = ()  # the model has handed over to a tool
    reasonings: tuple[Reasoning, ...] = (THINK,)
    trims = True

    @property
    def markers(self) -> str:
        """A special token counts as text to this syntax if it is part of this."""
        reasoning = [text for each in self.reasonings for text in astuple(each)]
        calls = (self.opener, self.closer, *self.other_openers, *self.inner)
        return "\0".join([*reasoning, *calls, *self.ignored])

    def dialect_for(self, template: str) -> "Syntax":
        """Where a family's releases differ, the syntax of the one that has this template."""
        return self

    def read(self, scan: Scanner, out: Output, expected: Expectation) -> Steps[None]:
        space = yield from scan.run(SPACE)
        known = {each.opener: each for each in self.reasonings if expected.may_reason}
        if reasoning := known.get((yield from scan.take(*known))) or expected.opened:
            out.thinking = reasoning
            if not (yield from scan.until((reasoning.closer,), out.reasoning)):
                return
            scan.advance(len(reasoning.closer))
            out.thinking, out.in_markup = None, True
            yield from scan.run(_NEWLINES)
            out.in_markup = False
            space = yield from scan.run(SPACE)
        out.content(space)
        yield from self._read_answer(scan, out, expected)

    def _read_answer(self, scan: Scanner, out: Output, expected: Expectation) -> Steps[None]:
        openers = (self.opener, *(() if expected.enforced else self.other_openers))
        first = self.first_openers[: 1 if expected.enforced else None]
        if not out.tools:
            openers = first = ()
        if (yield from scan.sees(*first)):
            yield from out.attempt(self.read_calls(scan, out), marked=False)
        if expected.verbatim and not out.calls and not (yield from scan.sees(*openers)):
            yield from scan.until((), out.content)
        while marker := (yield from scan.until((*openers, *self.ignored), out.content)):
            if marker in self.ignored:
                scan.advance(len(marker))
            else:
                yield from out.attempt(self.read_calls(scan, out))

    def read_calls(self, scan: Scanner, out: Output) -> Steps[None]:
        """From an opener, which is still unread, to the end of the calls that it opens."""
        yield from scan.take(self.opener)
        yield from read_json_calls(scan, out)
        if self.closer:
            yield from scan.close(self.closer)

    def write(self, calls: Sequence[ToolCall]) -> str:
        """For a template that has no place for earlier calls."""
        return f"{self.opener}[{', '.join(map(json_call, calls))}]{self.closer}"

    def call_rule(self, rules: "Rules", tool: Tool) -> str:
        return rules.json_call(tool)

    def calls_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        """What follows the opener."""
        calls = rules.listed(rules.either(self.call_rule(rules, tool) for tool in tools), many)
        return f'"[" {calls} "]" {rules.literal(self.closer)}'

    def required_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        return f"{rules.literal(self.opener)} {self.calls_rule(rules, tools, many)}"

    def free_rule(self, rules: "Rules", tools: Sequence[Tool]) -> str:
        """Any text, in which each call is a sound one."""
        return f"({rules.through(self.opener)} {self.calls_rule(rules, tools, True)})* TEXT"

    def answer_rule(self, rules: "Rules", answer: str) -> str:
        return answer


class OneCallEach(Syntax):
    """Each call has an opener of its own."""

    separator = "\n"

    def write_call(self, call: ToolCall) -> str:
        raise NotImplementedError

    def write(self, calls: Sequence[ToolCall]) -> str:
        return self.separator.join(self.opener + self.write_call(c) + self.closer for c in calls)

    def calls_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        call = rules.either(self.call_rule(rules, tool) for tool in tools)
        return f"{call} {rules.literal(self.closer)}"

    def required_rule(self, rules: "Rules", tools: Sequence[Tool], many: bool) -> str:
        call = rules.define(super().required_rule(rules, tools, many))
        return f"{call} ({'GAP? ' if self.separator else ''}{call})*" if many else call


def json_call(call: ToolCall, key: str = "arguments") -> str:
    return to_json({"name": call.name, key: call.arguments})
