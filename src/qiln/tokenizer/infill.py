"""The tokens with which a model fills in the middle."""

from collections.abc import Callable
from typing import NamedTuple

from qiln.tokenizer.tokenizer import Tokenizer


class Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str = ""  # without one, the suffix comes first, and the reply goes on from the prefix


_KNOWN = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code
    Markers(*(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end"))),  # DeepSeek
    Markers("[PREFIX]", "[SUFFIX]"),  # Codestral
)


def markers_among(has_token: Callable[[str], bool]) -> Markers | None:
    return next((each for each in _KNOWN if all(map(has_token, filter(None, each)))), None)


def markers_of(tokenizer: Tokenizer | None) -> Markers | None:
    if tokenizer is None:
        return None
    return markers_among(lambda token: tokenizer.backend.token_to_id(token) is not None)
