"""Records to JSON and back, strictly: a missing, unknown or mistyped field is a ValueError.

A record is a dataclass or a named tuple. Each is written with its class name under "is", which
tells the members of a union apart.
"""

import dataclasses
import math
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar

T = TypeVar("T")
_Reader = Callable[[Any], Any]

TAG = "is"


def to_json(value: Any) -> Any:
    if _is_record(type(value)):
        fields = {name: to_json(getattr(value, name)) for name in type(value).__annotations__}
        return {TAG: type(value).__name__, **fields}
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def from_json(kind: type[T], data: Any) -> T:
    value: T = _reader(typing.cast(Any, kind))(data)
    return value


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _mismatch(wanted: object, data: Any) -> ValueError:
    return ValueError(f"expected {wanted}, found {str(data)[:40]!r}")


@cache
def _reader(kind: Any) -> _Reader:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _union_reader(members)
    if origin is tuple:
        return _tuple_reader(members)
    if _is_record(kind):
        return _record_reader(kind)

    def read(data: Any) -> Any:
        if origin is Literal and data in members:
            return data
        if kind is float and type(data) in (int, float) and abs(data) <= 1e308:
            return float(data)
        if type(data) is kind and not (kind is float and not math.isfinite(data)):
            return data
        raise _mismatch(members or kind.__name__, data)

    return read


def _union_reader(members: tuple[Any, ...]) -> _Reader:
    optional = types.NoneType in members
    readers = {getattr(m, "__name__", ""): _reader(m) for m in members if m is not types.NoneType}
    only = next(iter(readers.values())) if len(readers) == 1 else None

    def read(data: Any) -> Any:
        if data is None and optional:
            return None
        chosen = only or (isinstance(data, dict) and readers.get(str(data.get(TAG))))
        if not chosen:
            raise _mismatch(f"one of {', '.join(readers)}", data)
        return chosen(data)

    return read


def _tuple_reader(members: tuple[Any, ...]) -> _Reader:
    any_length = members[-1] is Ellipsis
    readers = [_reader(member) for member in members if member is not Ellipsis]

    def read(data: Any) -> Any:
        if not isinstance(data, list) or not (any_length or len(data) == len(readers)):
            raise _mismatch("a list" if any_length else f"a list of {len(readers)}", data)
        if any_length:
            return tuple(map(readers[0], data))
        return tuple(reader(item) for reader, item in zip(readers, data, strict=True))

    return read


def _record_reader(kind: Any) -> _Reader:
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}

    def read(data: Any) -> Any:
        if not isinstance(data, dict) or data.get(TAG, kind.__name__) != kind.__name__:
            raise _mismatch(kind.__name__, data)
        values = {}
        for name, item in data.items():
            if name in readers:
                try:
                    values[name] = readers[name](item)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
            elif name != TAG:
                raise ValueError(f"{kind.__name__} has no field {name!r}")
        try:
            return kind(**values)
        except TypeError as error:  # a field without a default is missing
            raise ValueError(str(error)) from None

    return read
