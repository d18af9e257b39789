"""From messages and tools to a prompt: the template's own where it has one, else one that works."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

from qiln.chat import fitting
from qiln.chat.fitting import Turns
from qiln.chat.pictures import render_with_pictures
from qiln.chat.reply import JsonObject
from qiln.chat.syntax import Syntax
from qiln.chat.template import TooSlow, render
from qiln.errors import RequestError

_END_OF_TEXT = "QILNxENDxOFxTEXT"
_QUESTION = {"role": "user", "content": "probe_question"}
_PROBE_TOOLS = fitting.described([{"type": "function", "function": {"name": "probe_tool"}}])


class Template:
    """A chat template. What it can show is found by rendering small conversations, once."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], with_tools: bool, marker: str
    ) -> None:
        """`marker` is what it should write for a picture, if the model takes any."""
        self._marker = marker
        self._source, self._special_tokens, self._with_tools = source, special_tokens, with_tools
        self.words = frozenset(re.findall(r"\w+", source))
        self._levels: dict[str, list[str]] = {}

    def prompt(
        self, turns: Turns, tools: Turns, variables: JsonObject, syntax: Syntax, continued: bool
    ) -> str:
        if continued:
            turns = [*turns[:-1], {**turns[-1], "content": turns[-1]["content"] + _END_OF_TEXT}]
        turns, variables = self._fitted(turns, syntax), {**variables}
        variables.setdefault("add_generation_prompt", not continued)
        if tools and not self._shows_tools:
            turns, tools = fitting.tools_as_text(turns, tools, syntax), []
        refusals = []
        for attempt in _attempts(turns, tools):
            try:
                text = self._render(*attempt, variables)
            except TooSlow:
                raise
            except RequestError as error:
                refusals.append(error)
                continue
            if self._has_lost_system(attempt[0], text):
                refusals.append(RequestError("the chat template leaves the system message out"))
                continue
            if continued and _END_OF_TEXT not in text:
                raise RequestError("this chat template cannot continue the final message")
            return text.rpartition(_END_OF_TEXT)[0] if continued else text
        raise refusals[0]

    def _fitted(self, turns: Turns, syntax: Syntax) -> Turns:
        most_calls = max(len(turn.get("tool_calls", ())) for turn in turns)
        if most_calls and not self._shows_calls:
            turns = fitting.calls_as_text(turns, syntax)
        elif most_calls > 1 and not self._shows_parallel_calls:
            turns = fitting.one_call_a_turn(turns)
        if any("tool_calls" in t and t["content"] for t in turns) and self._needs_calls_apart:
            turns = fitting.text_before_calls(turns)
        if any(turn["role"] == "tool" for turn in turns) and not self._shows_results:
            turns = fitting.results_as_text(turns)
        opening = fitting.opening_length(turns)
        if opening > 1 and not self._shows_several_systems:
            turns, opening = fitting.one_opening(turns), 1
        has_later_system = any(turn["role"] == "system" for turn in turns[opening:])
        if has_later_system and not self._shows_later_system:
            turns = fitting.later_system_as_user(turns)
        if "reasoning_content" not in self.words and syntax.name == "gpt-oss":
            turns = list(map(_with_thinking, turns))
        return turns

    def _render(self, turns: Turns, tools: Turns, variables: JsonObject) -> str:
        if any("tool_calls" in turn for turn in turns):
            turns = self._call_form(turns)
        return self._render_as_given(turns, tools, variables)

    def _render_as_given(self, turns: Turns, tools: Turns, variables: JsonObject) -> str:
        def rendered(turns: Turns) -> str:
            if self._wants_parts:
                turns = list(map(_in_parts, turns))
            return render(self._source, turns, tools or None, {**self._special_tokens, **variables})

        return render_with_pictures(turns, self._marker, rendered)

    def probe(
        self,
        turns: Turns,
        tools: Turns | None = None,
        *,
        systems: int = 0,
        add_generation_prompt: bool = True,
    ) -> str:
        """Renders numbered system messages, a question and then `turns`. Empty if it is refused."""
        tools = tools or (_PROBE_TOOLS if self._with_tools else [])
        opening = [{"role": "system", "content": f"probe_system{n}"} for n in range(systems)]
        variables = {"add_generation_prompt": add_generation_prompt}
        try:
            return self._render([*opening, _QUESTION, *turns], tools, variables)
        except RequestError:
            return ""

    def levels(self, variable: str, known: Sequence[str]) -> list[str]:
        """The `known` values that it names and accepts. If it prints any value, the usual too."""

        def prompt_at(level: str) -> str:
            try:
                return self._render([_QUESTION], [], {variable: level})
            except RequestError:
                return ""

        if variable not in self._levels:
            named = set(re.findall(r"""["'](\w+)(?=["'])""", self._source))
            if "probe_level" in prompt_at("probe_level"):
                named |= {"low", "medium", "high"}
            self._levels[variable] = [each for each in known if each in named and prompt_at(each)]
        return self._levels[variable]

    def _has_lost_system(self, turns: Turns, text: str) -> bool:
        """Where the message is plainly there, nothing more is rendered."""
        first = turns[0]
        missing = first["role"] == "system" and first["content"].strip() not in text
        if missing and turns[-1]["role"] == "tool" and not self._shows_system_with_results:
            return True
        return missing and not self._shows_system

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates for images read only lists of parts."""

        def shows(turn: JsonObject) -> bool:
            try:
                return "probe_question" in render(self._source, [turn], None, self._special_tokens)
            except RequestError:
                return False

        return "text" in self.words and not shows(_QUESTION) and shows(_in_parts(_QUESTION))

    @cached_property
    def _call_form(self) -> Callable[[Turns], Turns]:
        """The first in which it writes a call's name."""
        tools = _PROBE_TOOLS if self._with_tools else []
        for form in (list, fitting.arguments_as_text, fitting.names_in_ids):
            with suppress(RequestError):
                turns = form([_QUESTION, *_exchange(1)])
                if "probe_call0" in self._render_as_given(turns, tools, {}):
                    return form
        return list

    @cached_property
    def _shows_tools(self) -> bool:
        return "probe_tool" in self.probe([])

    @cached_property
    def _shows_system(self) -> bool:
        return "probe_system0" in self.probe([], systems=1)

    @cached_property
    def _shows_system_with_results(self) -> bool:
        """Some put it into the last message, and only if that is the user's."""
        return "probe_system0" in self.probe(_exchange(1), systems=1)

    @cached_property
    def _shows_several_systems(self) -> bool:
        return _systems_in(self.probe([], systems=3)) == ["0", "1", "2"]

    @cached_property
    def _shows_later_system(self) -> bool:
        """Some keep only the first, and some only the last."""
        later: Turns = []
        for number in (1, 2):
            reminder = {"role": "system", "content": f"probe_system{number}"}
            later += [{"role": "assistant", "content": "probe_answer"}, reminder, _QUESTION]
        return _systems_in(self.probe(later, systems=1)) == ["0", "1", "2"]

    @cached_property
    def _needs_calls_apart(self) -> bool:
        """It drops the text beside a call, and shows it as a turn of its own."""
        asking, result = _exchange(1)
        turns = [{**asking, "content": "probe_answer"}, result]
        together, apart = self.probe(turns), self.probe(fitting.text_before_calls(turns))
        return "probe_answer" not in together and "probe_answer" in apart

    @cached_property
    def _shows_calls(self) -> bool:
        return "probe_call0" in self.probe(_exchange(1))

    @cached_property
    def _shows_parallel_calls(self) -> bool:
        return "probe_call1" in self.probe(_exchange(2))

    @cached_property
    def _shows_results(self) -> bool:
        """A template that knows no tools may print any role, which its model has never seen."""
        knows_tools = self._shows_calls or "tools" in self.words
        return knows_tools and "probe_result" in self.probe(_exchange(1))


@lru_cache(maxsize=32)
def template_of(
    source: str, tokens: tuple[tuple[str, str], ...], with_tools: bool, marker: str = ""
) -> Template:
    return Template(source, dict(tokens), with_tools, marker)


def _attempts(turns: Turns, tools: Turns) -> Iterator[tuple[Turns, Turns]]:
    """The conversation as it is, and then with more and more done to please the template."""
    yield turns, tools
    changes: list[Callable[[Turns], Turns]] = [
        lambda same: same,
        fitting.plain_ids,
        fitting.later_system_as_user,
        fitting.strict_turns,
        fitting.system_as_user,
    ]
    for change in changes:
        before, turns, tools = (turns, tools), change(turns), fitting.described(tools)
        if (turns, tools) != before:
            yield turns, tools


def _systems_in(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"probe_system(\d)", text)))


def _exchange(count: int) -> Turns:
    functions = [{"name": f"probe_call{n}", "arguments": {"x": 1}} for n in range(count)]
    calls = [{"id": f"{n:09d}", "type": "function", "function": f} for n, f in enumerate(functions)]
    results = [{"role": "tool", "content": "probe_result", "tool_call_id": c["id"]} for c in calls]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _in_parts(turn: JsonObject) -> JsonObject:
    if isinstance(turn["content"], list):
        return turn
    return {**turn, "content": [{"type": "text", "text": turn["content"]}]}


def _with_thinking(turn: JsonObject) -> JsonObject:
    """gpt-oss's template has another name for reasoning, and beside a call takes only one text."""
    if not (thinking := turn.get("reasoning_content")):
        return turn
    if "tool_calls" in turn and turn["content"]:
        return {**turn, "thinking": f"{thinking}\n{turn['content']}", "content": ""}
    return {**turn, "thinking": thinking}
