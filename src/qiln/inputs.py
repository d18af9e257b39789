"""Checks that every reader of outside input shares."""

import math
import operator
from contextlib import suppress
from reprlib import repr as brief
from typing import Any

from qiln.errors import QilnError

_UNICODE = (
    "utf-8-sig",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
    "utf-8",
)
SAMPLE_BYTES = 4096
# The detector wants ten bytes or more, and takes digits and signs for UTF-16 in the wrong byte
# order. So it is shown a repeated sample in which all but zeros and byte order marks is a letter.
_AS_LETTERS = bytes(byte if byte in b"\0\xef\xbb\xbf\xfe\xff" else 0xC4 for byte in range(256))


def detect_encoding(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. Other encodings are never guessed, so a bad byte changes nothing."""
    import chardet  # slow to load, and a warm start reads only JSON

    sample = (start[:SAMPLE_BYTES] * 8)[:SAMPLE_BYTES].translate(_AS_LETTERS)
    found = chardet.detect(sample, include_encodings=_UNICODE, no_match_encoding="utf-8")
    return (found["encoding"] or "utf-8").lower()


def whole_number(
    name: str, value: Any, error: type[QilnError], low: float = 0, high: float = math.inf
) -> int:
    """Takes NumPy's integers too, but not True or False."""
    with suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    bounds = f" from {low}" * (low > -math.inf) + f" to {high}" * (high < math.inf)
    raise error(f"{name} must be a whole number{bounds}, not {brief(value)}")
