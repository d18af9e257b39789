"""A stable spelling of settings, for hashing."""

import json
from typing import Any

from QEfficient._errors import UsageError
from qiln.errors import OptionError


def to_hashable(obj: Any) -> bytes:
    """Compact JSON, with keys and sets sorted."""
    try:
        text = json.dumps(
            obj, sort_keys=True, separators=(",", ":"), allow_nan=False, default=_sorted_set
        )
    except ValueError as error:
        raise OptionError(f"this value has no JSON form: {error}") from None
    except TypeError as error:
        raise UsageError(f"this value has no JSON form: {error}") from None
    return text.encode()


def _sorted_set(value: object) -> list[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise TypeError(f"it holds a {type(value).__name__}")
