"""What tables of every format share: named columns, and cells that can be written as text."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from reprlib import repr as brief
from typing import Any, Protocol

from qiln.batch.entry import Row
from qiln.batch.prompts import PromptsFile
from qiln.batch.records import finite, json_text, plain
from qiln.errors import RequestError
from qiln.wording import suggestion

HEADER_ROWS = 50  # the header is among the first so many
_COLUMNS_SHOWN = 12


class Table(Protocol):
    header: list[str]  # as the file has it
    columns: list[str]  # the same names made unique, which the cells go by

    def rows(self, needed: Collection[str] | None = None) -> Iterator[Row]:
        """Starts from the first row at each call. Cells that are not `needed` may be left out."""


class LinesTable:
    """Text or JSON Lines. Its columns are the keys that any line has."""

    def __init__(self, prompts: PromptsFile) -> None:
        self._prompts = prompts
        prompts.lines.rewind()
        self.header = self.columns = list({name: 0 for row in self.rows() for name in row.cells})

    def rows(self, needed: Collection[str] | None = None) -> Iterator[Row]:
        return self._prompts.rows()


def folded(name: str) -> str:
    """Names that differ only in letter case or in white space mean the same column."""
    return " ".join(name.split()).casefold()


def unique_names(header: Sequence[str]) -> list[str]:
    taken, names = set(header), dict[str, None]()
    for place, name in enumerate(header, 1):
        if not name.strip() or name in names:
            name = f"{name.strip() or 'column'}_{place}"
            while name in taken:
                name += "_"
            taken.add(name)
        names[name] = None
    return list(names)


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def header_places(rows: list[list[str]]) -> Iterator[int]:
    """The rows that have only titles above them: rows that are narrower, or set apart by a gap."""
    widest = 0
    for place, row in enumerate(rows):
        follows_gap = place > 0 and not filled(rows[place - 1])
        if filled(row) and (widest <= 1 or filled(row) > widest or follows_gap):
            yield place
        widest = max(widest, filled(row))


def find_column(table: Table, name: str) -> str | None:
    """The exact name wins over one in other letter case."""
    pairs = list(zip(table.header, table.columns, strict=True))
    found = [column for shown, column in pairs if name in (shown, column)] or [
        column for shown, column in pairs if folded(shown) == folded(name)
    ]
    if len(found) > 1:
        raise RequestError(f"{len(found)} columns are named {name!r}; rename all but one")
    return found[0] if found else None


def missing_column(name: str, header: Iterable[str], file: str) -> RequestError:
    names = [each.strip() for each in header if each.strip()]
    shown = ", ".join(map(brief, names[:_COLUMNS_SHOWN])) + ", ..." * (len(names) > _COLUMNS_SHOWN)
    hint = suggestion(name, names) or "; name one of those, and write {{ and }} for plain braces"
    if name == "prompt":  # the default
        hint = (
            "; name one, as in --prompt-template 'Say: {name}', "
            "or pass --prompts-format text if each line is a prompt"
        )
    return RequestError(f"{file} has no column {name!r}, only {shown or 'none at all'}{hint}")


def cell_text(value: Any) -> str:
    if isinstance(value, float):
        value = finite(value)
    if value is None:
        return ""
    if not isinstance(value, str | int | float | list | dict):
        value = plain(value)
    return value if isinstance(value, str) else json_text(value)


def normalised(cell: Any) -> Any:
    """A list or object in one form, whether or not it has been through Arrow.

    Arrow gives every object of a column each field that any of them has, as a null. And if one
    number in a field has a fraction, it makes floats of them all.
    """

    def part(value: Any) -> Any:
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
        return int(value) if is_whole else normalised(value)

    if isinstance(cell, dict):
        return {name: part(item) for name, item in cell.items() if item is not None}
    return list(map(part, cell)) if isinstance(cell, list) else cell
