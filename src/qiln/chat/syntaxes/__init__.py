"""One file for each way in which models write calls."""

from functools import cache, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING

from qiln.errors import RequestError
from qiln.wording import suggestion

if TYPE_CHECKING:
    from qiln.chat.syntax import Syntax

DEFAULT = "qwen3-hermes"
# A template is tried against them in this order, since some signs are part of others' too.
NAMES = (
    "gpt-oss",
    "gemma4",
    "functiongemma",
    "qwen3-xml",
    "mistral",
    "nemotron",
    "lfm2",
    "olmo3",
    DEFAULT,
    "granite",
    "llama",
)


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
    shown = (each for each in map(_load, NAMES) if any(sign in text for sign in each.signs))
    return next(shown, _load(DEFAULT))
