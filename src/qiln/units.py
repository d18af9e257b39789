"""Sizes and durations, as people write them."""

import math
import re

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d{1,20}(?:\.\d*)?|\.\d+)"
_SPAN = rf"{_NUMBER}({'|'.join(_SECONDS)})"
_TEN_YEARS = 3650 * 86400


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if match is None:
        raise ValueError(f"write a size such as 500MB or 2GiB, not {text!r}")
    base: int = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** _POWERS[match[2] or ""])


def parse_duration(given: object) -> float:
    """Seconds, or Go's form, such as 1h30m. One that is negative is for ever."""
    text = given.strip() if isinstance(given, str) else ""
    if isinstance(given, int | float) and not isinstance(given, bool) and given == given:
        seconds = given
    elif re.fullmatch(rf"[-+]?{_NUMBER}", text):
        seconds = float(text)
    elif re.fullmatch(rf"[-+]?({_SPAN}){{1,8}}", text):
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, text))
        seconds *= -1 if text.startswith("-") else 1
    else:
        raise ValueError(f"write seconds, a time such as 10m or 1h30m, or -1, not {given!r:.100}")
    return float(seconds) if 0 <= seconds < _TEN_YEARS else math.inf
