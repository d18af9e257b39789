"""A conversation with its options, and the turn that it asks of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any, Protocol

from qiln.errors import RequestError
from qiln.record import Record
from qiln.wording import suggestion

if TYPE_CHECKING:
    from qiln.chat.prompts import Template
    from qiln.chat.reply import Reasoning
    from qiln.chat.syntax import Syntax
    from qiln.chat.tools import Tool

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_EFFORT_NAMES = ("reasoning_effort", "reasoning_strength")  # in templates
_ALWAYS_KNOWN = ("enable_thinking", "add_generation_prompt")
_NOT_VARIABLES = ("self", "messages", "tools")


class HasTemplates(Protocol):
    """What a conversation needs of a tokenizer."""

    templates: dict[str, str]
    special_tokens: dict[str, str]

    @property
    def has_chat_template(self) -> bool: ...


@dataclass(frozen=True, eq=False, repr=False)
class Chat(Record):
    """A prompt. `messages`, `tools` and `tool_choice` have the shapes of OpenAI's chat API."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool | None = None  # None: the model's choice, but one if it must call
    template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None  # "none" switches reasoning off
    continue_final_message: bool = False
    format: str | None = None  # the syntax of calls and reasoning; None: as the template shows

    @classmethod
    def parse(cls, messages: Any, **options: Any) -> "Chat":
        """Like `Chat(...)`, but refuses a misspelt name with the nearest right one."""
        names = [field.name for field in fields(cls)]
        for name in options.keys() - names:
            raise RequestError(f"unknown chat option {name!r}{suggestion(name, names)}")
        return cls(messages, **options)


@dataclass(eq=False, repr=False)
class Turn:
    """What the reply to a `Chat` may be."""

    prompt: str  # with stand-ins for its pictures, as in `chat.pictures`
    pictures: list[Any]  # as the caller gave them
    syntax: "Syntax"
    tools: "Mapping[str, Tool]"  # those that it may call
    required: bool  # it must call one
    single: bool  # it ends at its first call
    many: bool  # where it must call, it may do so more than once
    continued: bool
    opened: "Reasoning | None"  # by the prompt
    may_open: "tuple[Reasoning, ...]"  # by the model; only that which the template shows, if any
    shows_reasoning: bool
    reasoning_off: bool
    grammar: list[Any]  # the engine keeps it here, once compiled

    @property
    def enforces_calls(self) -> bool:
        return self.required or any(tool.strict for tool in self.tools.values())


def prepare_turn(chat: Chat, tokenizer: HasTemplates, picture_words: Sequence[str] = ()) -> Turn:
    """`picture_words` are the model's for pictures, with the template's marker first."""
    from qiln.chat.messages import plain_messages
    from qiln.chat.parser import opened_by
    from qiln.chat.pictures import take_pictures, with_typed_words_hidden
    from qiln.chat.prompts import template_of
    from qiln.chat.syntaxes import plain_syntax, syntax_named
    from qiln.chat.template import plain_json
    from qiln.chat.tools import choose_tools, read_tools

    messages, pictures = take_pictures(chat.messages, bool(picture_words))
    turns, described = plain_messages(plain_json(messages)), plain_json(chat.tools or [])
    if not isinstance(described, list):
        raise RequestError(f"tools must be a list, not {brief(chat.tools)}")
    tools, mode = choose_tools(read_tools(described), chat.tool_choice)
    shown = [] if mode == "none" else [_wrapped(tool) for tool in described]
    source = tokenizer.templates.get("tool_use" if shown else "default")
    if (source := source or tokenizer.templates.get("default")) is None:
        raise RequestError(
            "this model has no chat template; give it a plain prompt, or give it a template"
        )
    sources = "\n".join(tokenizer.templates.values())
    tokens = tuple(tokenizer.special_tokens.items())
    syntax = plain_syntax(sources) if chat.format is None else syntax_named(chat.format)
    if chat.format is None and (shown or any("tool_calls" in turn for turn in turns)):
        from qiln.chat.detection import call_syntax

        for_tools = tokenizer.templates.get("tool_use") or source
        syntax = call_syntax(template_of(for_tools, tokens, True, *picture_words[:1]), syntax)
    syntax = syntax.dialect_for(sources)
    template = template_of(source, tokens, bool(shown), *picture_words[:1])
    if picture_words:
        turns, shown = (with_typed_words_hidden(each, picture_words) for each in (turns, shown))
    variables = _variables(chat, template)
    off = variables.get("enable_thinking") is False
    prompt = template.prompt(turns, shown, variables, syntax, chat.continue_final_message)
    opened, closed = opened_by(prompt, syntax), tuple(each.closer for each in syntax.reasonings)
    known = tuple(each for each in syntax.reasonings if each.closer in sources)
    if chat.continue_final_message:
        begun = turns[-1]["content"].lstrip()
        unclosed = (r for r in syntax.reasonings if r.closer not in begun)
        opened = next((each for each in unclosed if begun.startswith(each.opener)), None)
    decided = off or opened or chat.continue_final_message or prompt.rstrip().endswith(closed)
    return Turn(
        prompt,
        pictures,
        syntax,
        tools,
        required=mode in ("required", "named"),
        single=chat.parallel_tool_calls is False,
        # Only on request: left free to add calls, small models seldom stop.
        many=mode == "required" and bool(chat.parallel_tool_calls),
        continued=chat.continue_final_message,
        opened=opened,
        may_open=() if decided else known or syntax.reasonings,
        shows_reasoning=bool(known),
        reasoning_off=off,
        grammar=[],
    )


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    function = {k: v for k, v in tool.get("function", tool).items() if v is not None}
    if "function" in tool:
        return {**tool, "function": function}
    return {"type": function.pop("type", "function"), "function": function}


def _variables(chat: Chat, template: "Template") -> dict[str, Any]:
    if not isinstance(given := chat.template_kwargs or {}, Mapping):
        raise RequestError(f"template_kwargs maps names to values, and is not {brief(given)}")
    for name in given:
        if name in _NOT_VARIABLES or (name not in template.words and name not in _ALWAYS_KNOWN):
            raise RequestError(f"{name!r} is not a variable of this model's chat template")
    if (effort := chat.reasoning_effort) is None:
        return dict(given)
    if effort not in EFFORTS:
        raise RequestError(f"reasoning_effort is one of {', '.join(EFFORTS)}, not {brief(effort)}")
    on = effort != "none"
    levels = {
        name: _nearest(effort, template.levels(name, EFFORTS))
        for name in _EFFORT_NAMES
        if name in template.words
    }
    return {"enable_thinking": on, "thinking": on, **levels, **given}


def _nearest(effort: str, levels: Sequence[str]) -> str:
    """Of two as near, the higher. Only "none" itself switches reasoning off."""
    others = (level for level in reversed(levels) if level != "none" or effort == "none")
    rank = EFFORTS.index
    return min(others, key=lambda level: abs(rank(level) - rank(effort)), default=effort)


def can_chat(tokenizer: HasTemplates | None) -> bool:
    return tokenizer is not None and tokenizer.has_chat_template


def templated(prompt: Any, raw: bool, system: str | None, has_template: bool) -> Any:
    """A text becomes a user's message where the model has a chat template, unless it is raw."""
    if isinstance(prompt, Chat):
        return replace(prompt, messages=templated(prompt.messages, raw, system, has_template))
    if isinstance(prompt, str) and prompt and has_template and not raw:
        prompt = [{"role": "user", "content": prompt}]
    if system is None:
        return prompt
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], dict):
        raise RequestError("--system needs a model with a chat template, and a prompt not raw")
    has_own = prompt[0].get("role") == "system"
    return prompt if has_own else [{"role": "system", "content": system}, *prompt]


def as_prompt(
    given: Any, raw: bool, system: str | None, has_template: bool, options: Mapping[str, Any]
) -> Any:
    """As `templated`, but messages become a `Chat` with these options."""
    prompt = templated(given, raw, system, has_template)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        return Chat(prompt, **options)
    if options and prompt:
        raise RequestError(f"{min(options)} needs a chat template, and a prompt not raw")
    return prompt
