"""Settings that can name a whole vocabulary. Each is checked once, and copies of a `Sampling`
share it, so many choices of one request cost no more than one."""

import math
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any, NoReturn

from qiln.errors import RequestError
from qiln.inputs import whole_number

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from qiln.runner import Floats


_MAX_BIAS = 1e9  # keeps every adjusted logit finite in float32


class StopTokens(tuple[int, ...]):
    @classmethod
    def parse(cls, value: object) -> "StopTokens":
        if isinstance(value, cls):
            return value
        if not isinstance(value, list | tuple | set | frozenset):
            raise RequestError(f"stop_token_ids must be a list of token ids, not {brief(value)}")
        return cls(whole_number("each of stop_token_ids", token, RequestError) for token in value)

    @cached_property
    def members(self) -> frozenset[int]:
        return frozenset(self)

    @cached_property
    def largest(self) -> int:
        return max(self, default=0)


class LogitBias(dict[int, float]):
    @classmethod
    def parse(cls, value: object) -> "LogitBias":
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise RequestError(f"logit_bias must map token ids to numbers, not {brief(value)}")
        return cls((_token(key), _amount(amount)) for key, amount in value.items())

    @cached_property
    def arrays(self) -> "tuple[NDArray[np.intp], Floats]":
        import numpy as np  # not for a command's --help

        return np.fromiter(self, np.intp), np.fromiter(self.values(), np.float32)

    @cached_property
    def largest(self) -> int:
        return max(self, default=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a Sampling's logit_bias cannot be changed; make a new Sampling")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


def _token(key: object) -> int:
    if isinstance(key, str) and key.isdecimal() and len(key) < 20:  # JSON's keys are all text
        return int(key)
    if type(key) is int and key >= 0:
        return key
    return whole_number("a logit_bias key", key, RequestError)


def _amount(value: Any) -> float:
    is_number = isinstance(value, float | int | Real) and not isinstance(value, bool)
    if is_number and (value == -math.inf or -_MAX_BIAS <= value <= _MAX_BIAS):
        return float(value)
    raise RequestError(
        f"a logit_bias value must be a number from {-_MAX_BIAS:g} to {_MAX_BIAS:g}, "
        f"not {brief(value)}"
    )
