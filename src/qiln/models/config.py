"""Checked access to `config.json`: a setting that is wrong or unsupported is named."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from qiln.errors import CheckpointError, UnsupportedError
from qiln.inputs import whole_number

T = TypeVar("T")

MAX_SIZE = 2**31 - 1
_SMALLEST, _LARGEST = 1e-30, 1e30  # so that a number and its inverse are finite in float32


class Config:
    """A missing key has the family's default. A null is None, and turns a flag off."""

    def __init__(
        self, values: Mapping[str, Any], path: str = "", file: str = "config.json"
    ) -> None:
        self._file = file
        self._values = values
        self._path = path
        self._defaults: dict[str, Any] = {}
        self._aliases: dict[str, tuple[str, ...]] = {}
        self.keys_read: set[str] = set()

    def set_defaults(self, **defaults: Any) -> None:
        self._defaults.update(defaults)

    def set_if_null(self, key: str, value: Any) -> None:
        """Gives a default that also stands for null."""
        if self.get(key) is None:
            self._values = {**self._values, self._spelling(key): value}

    def has(self, key: str) -> bool:
        self.keys_read.add(key)
        return key in self._values

    def set_spellings(self, **spellings: tuple[str, ...]) -> None:
        """Gives the keys under which a setting may be found. The first that is there wins."""
        self._aliases.update(spellings)

    def get(self, key: str) -> Any:
        self.keys_read.update(self._aliases.get(key, (key,)))
        return self._values.get(self._spelling(key), self._defaults.get(key))

    def section(self, key: str) -> "Config":
        return Config(self.mapping(key), f"{self._path}{key}.", self._file)

    def mapping(self, key: str) -> Mapping[str, Any]:
        value = self.get(key)
        if value is not None and not isinstance(value, Mapping):
            self.reject(key, "an object")
        return value or {}

    def sequence(self, key: str) -> Sequence[Any] | None:
        value = self.get(key)
        if value is None or isinstance(value, list | tuple):
            return value
        self.reject(key, "a list")

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value not in (None, False, True):
            self.reject(key, "true or false")
        return bool(value)

    def size(self, key: str, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(key)
        if type(value) is float and value.is_integer():
            value = int(value)
        try:
            return whole_number(key, value, CheckpointError, least, most)
        except CheckpointError:
            self.reject(key, f"a whole number from {least} to {most}")

    def optional_size(self, key: str, *, most: int = MAX_SIZE) -> int | None:
        return None if self.get(key) is None else self.size(key, most=most)

    def number(self, key: str) -> float:
        value = self.get(key)
        if not _is_positive(value):
            self.reject(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        values = self.sequence(key) or ()
        if len(values) != count or not all(map(_is_positive, values)):
            self.reject(key, f"a list of {count} positive numbers")
        return tuple(map(float, values))

    def divisor(self, key: str, whole: int, of: str) -> int:
        value = self.size(key)
        if whole % value:
            self.reject(key, f"a divisor of the {whole} {of}")
        return value

    def choice(self, key: str, choices: Mapping[str, T]) -> T:
        value = self.get(key)
        if not isinstance(value, str) or value not in choices:
            self.refuse(key, f"supported: {', '.join(choices)}")
        return choices[value]

    def require(self, key: str, *supported: Any) -> None:
        """Refuses every value of a setting but these, and null."""
        if self.get(key) not in (None, *supported):
            self.refuse(key, f"it must be {_show(supported[0]) if supported else 'null'}")

    def reject(self, key: str, expected: str) -> NoReturn:
        """For a value that no model can have."""
        raise CheckpointError(f"{self._file} has {self._quote(key)}, but that must be {expected}")

    def refuse(self, key: str, advice: str) -> NoReturn:
        """For a sound value that needs something Qiln lacks."""
        raise UnsupportedError(
            f"{self._file} has {self._quote(key)}, which is not supported; {advice}"
        )

    def _spelling(self, key: str) -> str:
        spellings = self._aliases.get(key, (key,))
        return next((name for name in spellings if name in self._values), spellings[-1])

    def _quote(self, key: str) -> str:
        return f"{self._path}{self._spelling(key)} = {_show(self.get(key))}"


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and _SMALLEST <= value <= _LARGEST


def _show(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return reprlib.repr(value)
