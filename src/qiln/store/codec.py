"""Dataclasses to and from JSON. Reading checks every value against its field's type."""

from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")
Reader = Callable[[Any], Any]


def encode(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in fields(value)}
    return [encode(item) for item in value] if isinstance(value, tuple) else value


def decode(kind: type[T], data: Any) -> T:
    """Raises ValueError, with the path to the value that does not fit."""
    value: T = _reader(kind)(data)  # type: ignore[arg-type]
    return value


@cache
def _reader(kind: Any) -> Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        return _record_reader(kind)
    if origin in (Union, UnionType):
        return _union_reader([_reader(argument) for argument in arguments])
    if origin is tuple:
        return _tuple_reader(arguments)
    if origin is not Literal and kind not in (str, int, float, bool, NoneType):
        raise TypeError(f"{kind} has no JSON form")

    def read(data: Any) -> Any:
        if type(data) is kind or data in arguments:
            return data
        raise ValueError(f"unexpected value {data!r:.40}")

    return read


def _record_reader(kind: Any) -> Reader:
    readers = {name: _reader(hint) for name, hint in get_type_hints(kind).items()}
    required = {field.name for field in fields(kind) if field.default is MISSING}

    def read(data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("not an object")
        if wrong := (data.keys() - readers.keys()) | (required - data.keys()):
            raise ValueError(f"the field {min(wrong)!r} is missing or unknown")
        values = {}
        for name, item in data.items():
            try:
                values[name] = readers[name](item)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return kind(**values)

    return read


def _union_reader(choices: list[Reader]) -> Reader:
    def read(data: Any) -> Any:
        for choice in choices[:-1]:
            try:
                return choice(data)
            except ValueError:
                continue
        return choices[-1](data)

    return read


def _tuple_reader(arguments: tuple[Any, ...]) -> Reader:
    readers = [_reader(argument) for argument in arguments if argument is not Ellipsis]
    any_length = arguments[-1] is Ellipsis

    def read(data: Any) -> Any:
        if not isinstance(data, list) or not (any_length or len(data) == len(readers)):
            raise ValueError("not a list of the right length")
        each = readers * len(data) if any_length else readers
        return tuple([reader(item) for reader, item in zip(each, data, strict=True)])

    return read
