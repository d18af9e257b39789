"""One file for each way in which models write calls."""

from functools import cache, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING

from qiln.errors import RequestError
from qiln.wording import suggestion

if TYPE_CHECKING:
    from qiln.chat.syntax import Syntax

DEFAULT = "qwen3-hermes"
# Where several parsers read a call, the first counts.
NAMES = (
    *("gpt-oss", "gemma4", "functiongemma", "qwen3-xml", "mistral", "nemotron", "lfm2", "olmo3"),
    *(DEFAULT, "granite", "llama", "deepseek", "glm", "kimi", "muse-glimmer"),
)
# Without tools, a syntax matters only for what surrounds reasoning and the answer. These differ
# from the default in that, and a template names their tokens.
_PLAIN_MARKERS = {
    "gpt-oss": ("<|channel|>",),
    "gemma4": ("<|channel>", "<|tool_call>"),
    "mistral": ("[THINK]", "[TOOL_CALLS]"),
    "kimi": ("<|open|>",),
    "muse-glimmer": ("to=self",),
    "granite": ("<response>",),
}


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
def plain_syntax(template: str) -> "Syntax":
    """For a conversation that has no tools. It renders nothing, and imports one syntax."""
    shown = (name for name, own in _PLAIN_MARKERS.items() if any(m in template for m in own))
    return _load(next(shown, DEFAULT))
