"""A base for the frozen dataclasses that every start imports."""

from dataclasses import fields
from typing import Any


class Record:
    """Has the methods that `dataclass(eq=False, repr=False)` leaves out.

    `dataclass` would compile them anew for each class, which is over a third of its time.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return _values(self) == _values(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(_values(self))

    def __repr__(self: Any) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"


def _values(record: Any) -> tuple[Any, ...]:
    return tuple(getattr(record, each.name) for each in fields(record) if each.compare)
