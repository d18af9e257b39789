"""Filling in the middle: a prompt of the text before a gap and the text after it."""

from qiln.serve.errors import ApiError
from qiln.tokenizer.infill import markers_of
from qiln.tokenizer.tokenizer import Tokenizer

_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>")


def infill_prompt(tokenizer: Tokenizer | None, prefix: str, suffix: str) -> str:
    if (markers := markers_of(tokenizer)) is None:
        message = "suffix needs a model with tokens for filling in the middle. Leave it out."
        raise ApiError(400, message, param="suffix")
    before, after = markers.prefix + prefix, markers.suffix + suffix
    return before + after + markers.middle if markers.middle else after + before


def infill_stops(tokenizer: Tokenizer) -> list[int]:
    """A middle ends with one of these, which a model tuned for chat does not list."""
    return [token for token in map(tokenizer.backend.token_to_id, _ENDS) if token is not None]
