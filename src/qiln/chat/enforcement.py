"""The grammar of an answer: calls in the model's own syntax, or the format that was asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from qiln.chat.rules import Rules
from qiln.chat.schemas import PROSE, Unenforceable, without
from qiln.chat.tools import Tool
from qiln.errors import RequestError

if TYPE_CHECKING:
    from qiln.chat.conversation import Turn

_ANY_OBJECT = {"type": "object"}
# A schema is a client's JSON, so it can break the code that walks it in any of these ways.
_BAD_SCHEMA = (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError)


def answer_grammar(
    turn: "Turn",
    new_rules: Callable[[], Rules],
    answer: Callable[[Rules], str] | None,
    problem_with: Callable[[str], str | None],
) -> str:
    """A strict tool's schema is enforced whole, or refused. Any other, as far as possible."""

    def build(tools: Sequence[Tool]) -> str:
        rules, syntax = new_rules(), turn.syntax
        if not turn.required and answer is None:
            return rules.grammar(syntax.free_rule(rules, tools))
        options = [syntax.required_rule(rules, tools, turn.many)] if tools else []
        if answer is not None and not turn.required:
            options.append(syntax.answer_rule(rules, answer(rules)))
        return rules.grammar(rules.either(options))

    def problem(tools: Sequence[Tool]) -> str | None:
        try:
            return problem_with(build(tools))
        except Unenforceable as error:
            return str(error)
        except _BAD_SCHEMA as error:
            return f"the schema is invalid ({type(error).__name__})"

    def best_form(tool: Tool) -> Tool:
        reason = None
        for form in _forms(tool, turn.required):
            if (reason := problem([form])) is None:
                return form
        raise RequestError(
            f"tool {tool.name!r} cannot be enforced: {reason}; simplify it, or leave strict out"
        )

    tools = [next(_forms(tool, turn.required)) for tool in turn.tools.values()]
    if tools and problem(tools):
        tools = [best_form(tool) for tool in turn.tools.values()]
        if problem(tools):  # each compiles alone, but together they are too large
            tools = [t if t.strict else replace(t, parameters=_ANY_OBJECT) for t in tools]
        if reason := problem(tools):
            raise RequestError(f"the strict tools cannot all be enforced: {reason}; give fewer")
    return build(tools)


def _forms(tool: Tool, required: bool) -> Iterator[Tool]:
    """Versions of the tool, each with a simpler schema than the last."""
    if tool.strict or required:
        yield replace(tool, parameters=without(tool.parameters, PROSE))
    if not tool.strict:
        if required:
            yield replace(tool, parameters=without(tool.parameters, {*PROSE, "pattern", "format"}))
        yield replace(tool, parameters=_ANY_OBJECT)
