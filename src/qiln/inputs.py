"""Checks that every reader of outside input shares."""

import codecs
import math
import operator
from collections.abc import Sequence
from contextlib import suppress
from reprlib import repr as brief
from typing import Any

from qiln.errors import QilnError

SAMPLE_BYTES = 16384
_UTF_8 = "utf-8-sig"  # with a byte order mark or without
_UNICODE = (_UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def detect_encoding(sample: bytes, code_pages: Sequence[str] = ()) -> str:
    """UTF-8, UTF-16, UTF-32, or one of the `code_pages`."""
    import chardet  # slow to load, and a warm start reads only JSON

    found = chardet.detect(
        sample[:SAMPLE_BYTES],
        include_encodings=(*_UNICODE, *code_pages),
        no_match_encoding=_UTF_8,
        empty_input_encoding=_UTF_8,
    )
    return codecs.lookup(found["encoding"] or _UTF_8).name


def whole_number(
    name: str, value: Any, error: type[QilnError], low: float = 0, high: float = math.inf
) -> int:
    """Takes NumPy's integers too, but not True or False."""
    with suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    bounds = f" from {low}" * (low > -math.inf) + f" to {high}" * (high < math.inf)
    raise error(f"{name} must be a whole number{bounds}, not {brief(value)}")
