"""Checks that every reader of outside input shares."""

import math
import operator
from contextlib import suppress
from reprlib import repr as brief
from typing import Any

from qiln.errors import QilnError

SAMPLE_BYTES = 4096
_UTF_8 = "utf-8-sig"  # with a byte order mark or without
_UNICODE = (_UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def detect_encoding(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. Other encodings are never guessed, so a bad byte changes nothing."""
    import chardet  # slow to load, and a warm start reads only JSON

    found = chardet.detect(
        start[:SAMPLE_BYTES],
        include_encodings=_UNICODE,
        no_match_encoding=_UTF_8,
        empty_input_encoding=_UTF_8,
    )
    return (found["encoding"] or _UTF_8).lower()


def whole_number(
    name: str, value: Any, error: type[QilnError], low: float = 0, high: float = math.inf
) -> int:
    """Takes NumPy's integers too, but not True or False."""
    with suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    bounds = f" from {low}" * (low > -math.inf) + f" to {high}" * (high < math.inf)
    raise error(f"{name} must be a whole number{bounds}, not {brief(value)}")
