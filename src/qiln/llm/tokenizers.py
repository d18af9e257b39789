"""Which tokenizer and chat template a model answers with."""

import copy
import os
from pathlib import Path
from typing import Any

from qiln.errors import OptionError
from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer, wrap_tokenizer


def read_template(given: Any) -> str | None:
    """`chat_template=` is a Jinja template, or a file that holds one."""
    if given is None or (isinstance(given, str) and ("{{" in given or "{%" in given)):
        return given
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"chat_template must be a text or a file, not a {type(given).__name__}")
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise OptionError(
            f"chat_template is neither a Jinja template nor a UTF-8 file that can be read: {error}"
        ) from None


def model_tokenizer(folder: Path, given: Any, template: str | None) -> Tokenizer | None:
    tokenizer = load_tokenizer(folder) if given is None else wrap_tokenizer(given)
    if template is None:
        return tokenizer
    if tokenizer is None:
        raise OptionError("chat_template needs a tokenizer, and this model has none")
    return with_template(tokenizer, template)


def with_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    changed = copy.copy(tokenizer)  # another LLM may be using the original
    changed.templates = {"default": template}
    return changed
