"""One file for each way in which models write calls."""

from functools import cache, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING

from qiln.errors import RequestError
from qiln.wording import suggestion

if TYPE_CHECKING:
    from qiln.chat.syntax import Syntax

DEFAULT = "qwen3-hermes"
# A chat template that has one of a syntax's signs uses that syntax. The first match counts, since
# some templates have the signs of several. They are here so that only that one is imported.
_SIGNS = {
    "gpt-oss": ("<|channel|>",),
    "gemma4": ("<|tool_call>",),
    "functiongemma": ("<start_function_call>",),
    "qwen3-xml": ("<parameter=",),
    "mistral": ("[TOOL_CALLS]", "[THINK]"),
    "nemotron": ("<TOOLCALL>",),
    "lfm2": ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["),
    "olmo3": ("<function_calls>",),
    DEFAULT: ("<tool_call>",),
    "granite": ("<|tool_call|>",),
    "llama": ("<|python_tag|>", "<|python_start|>", '"parameters": dictionary', '"name": function'),
}
NAMES = tuple(_SIGNS)


def syntax_named(name: str) -> "Syntax":
    if name not in NAMES:
        hint = suggestion(str(name), NAMES) or f"; choose from {', '.join(sorted(NAMES))}"
        raise RequestError(f"unknown chat format {name!r}{hint}")
    return _load(name)


@cache
def _load(name: str) -> "Syntax":
    syntax: Syntax = import_module(f"{__name__}.{name.replace('-', '_')}").SYNTAX
    return syntax


@lru_cache(maxsize=32)
def syntax_shown_by(template: str) -> "Syntax":
    text = template.replace("\\", "")
    shown = (name for name, signs in _SIGNS.items() if any(sign in text for sign in signs))
    return _load(next(shown, DEFAULT))
