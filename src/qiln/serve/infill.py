"""Filling in the middle: a prompt of the text before a gap and the text after it."""

from typing import NamedTuple

from qiln.serve.errors import ApiError
from qiln.tokenizer.tokenizer import Tokenizer


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str = ""  # without one, the suffix comes first, and the reply goes on from the prefix


_KNOWN = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code
    _Markers(*(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end"))),  # DeepSeek
    _Markers("[PREFIX]", "[SUFFIX]"),  # Codestral
)
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>")


def can_infill(tokenizer: Tokenizer | None) -> bool:
    return _markers_of(tokenizer) is not None


def infill_prompt(tokenizer: Tokenizer | None, prefix: str, suffix: str) -> str:
    if (markers := _markers_of(tokenizer)) is None:
        message = "suffix needs a model with tokens for filling in the middle. Leave it out."
        raise ApiError(400, message, param="suffix")
    before, after = markers.prefix + prefix, markers.suffix + suffix
    return before + after + markers.middle if markers.middle else after + before


def infill_stops(tokenizer: Tokenizer) -> list[int]:
    """A middle ends with one of these, which a model tuned for chat does not list."""
    return [token for token in map(tokenizer.backend.token_to_id, _ENDS) if token is not None]


def _markers_of(tokenizer: Tokenizer | None) -> _Markers | None:
    for markers in _KNOWN:
        if tokenizer and None not in map(tokenizer.backend.token_to_id, filter(None, markers)):
            return markers
    return None
