"""Finds a template's syntax for calls: it renders a call, and sees which parser reads it back."""

import re
from collections.abc import Iterator
from functools import lru_cache
from os.path import commonprefix

from qiln.chat.fitting import Turns
from qiln.chat.parser import parse_reply
from qiln.chat.prompts import Template
from qiln.chat.reply import ToolCall
from qiln.chat.syntax import Syntax
from qiln.chat.syntaxes import NAMES, syntax_named
from qiln.progress import warn

_CALL = ToolCall("probe_function", {"probe_key": "probe value"})
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": ""}}}
_FUNCTION = {"name": _CALL.name, "description": "", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
# What a prompt says of calls, or of tools, where its template writes no call. The first counts.
_ASKED_FOR = {
    "qwen3-xml": r"<parameter=",
    "mistral": r"\[TOOL_CALLS\]|\[AVAILABLE_TOOLS\]",
    "nemotron": r"<TOOLCALL>",
    "lfm2": r"<\|tool_(call|list)_start\|>|List of tools: \[",
    "olmo3": r"<function(s|_calls)>",
    "glm": r"<arg_key>",
    "qwen3-hermes": r"<tool_call>",
    "granite": r"<\|tool_call\|>",
    "llama": r"""<\|python_(tag|start)\|>|["']name["'](?![^{}]*probe_)[^{}]*["']parameters["']""",
}


@lru_cache(maxsize=32)
def call_syntax(template: Template, otherwise: Syntax) -> Syntax:
    replies = list(_written_calls(template))
    for name in NAMES:
        if any(parse_reply(reply, name, _TOOLS).tool_calls == [_CALL] for reply in replies):
            return syntax_named(name)
    prompt = template.probe([], _TOOLS)
    asked = (syntax_named(name) for name, form in _ASKED_FOR.items() if re.search(form, prompt))
    syntax = next(asked, otherwise)
    if syntax is otherwise and replies and _CALL.name in prompt:
        warn(
            "the chat template writes calls in a syntax that Qiln cannot read, so they stay in "
            'the text; use tool_choice="required", or another chat template'
        )
    return syntax


def _written_calls(template: Template) -> Iterator[str]:
    """The call as a reply, from each place at which a reply may begin."""
    function = {"name": _CALL.name, "arguments": _CALL.arguments}
    call = {"id": "000000000", "type": "function", "function": function}

    def ending_with(turn: Turns) -> str:
        return template.probe(turn, _TOOLS, add_generation_prompt=False)

    called = ending_with([{"role": "assistant", "content": "", "tool_calls": [call]}])
    answered = ending_with([{"role": "assistant", "content": "probe_answer"}])
    for other in (answered, template.probe([], _TOOLS)):
        reply = called[len(commonprefix([called, other])) :]  # noqa: RUF071 (not paths)
        if other and "probe value" in reply:
            yield reply
