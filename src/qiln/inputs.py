"""Checks that every reader of outside input shares."""

import json
import math
import operator
from contextlib import suppress
from reprlib import repr as brief
from typing import Any

from qiln.errors import QilnError


def detect_encoding(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, by the byte order mark, or else by the first character.

    Statistical detectors mistake short files, and UTF-8 with one bad byte, for something else.
    """
    return json.detect_encoding(start)


def whole_number(
    name: str, value: Any, error: type[QilnError], low: float = 0, high: float = math.inf
) -> int:
    """Takes NumPy's integers too, but not True or False."""
    with suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    bounds = f" from {low}" * (low > -math.inf) + f" to {high}" * (high < math.inf)
    raise error(f"{name} must be a whole number{bounds}, not {brief(value)}")
