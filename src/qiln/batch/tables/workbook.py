"""Reads one sheet of an Excel workbook. A formula counts as the value that was saved with it."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, time
from itertools import islice
from typing import Any, BinaryIO, NamedTuple
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.styles.numbers import is_datetime

from qiln.batch.entry import Row
from qiln.batch.formats import SHEET_ROWS
from qiln.batch.lines import Lines
from qiln.batch.tables.table import (
    HEADER_ROWS,
    cell_text,
    folded,
    header_places,
    missing_column,
    unique_names,
)
from qiln.errors import QilnError, RequestError
from qiln.progress import notice, warn
from qiln.wording import first_line, size_text, suggestion

MOST_BYTES = 10**9  # unpacked; a sheet is held in memory
_OLD_OR_LOCKED = b"\xd0\xcf\x11\xe0"
_ESCAPED = re.compile("_x(00[01][0-9A-F]|005F)_")  # how the format spells a control character


class Cell(NamedTuple):
    value: Any = None
    number_format: str = "General"

    @property
    def shown(self) -> Any:
        """Its value, with the leading zeros that its format adds, and no time if it shows none."""
        value = self.value
        if type(value) is int and value >= 0 and re.fullmatch("00+", self.number_format):
            return str(value).zfill(len(self.number_format))
        is_midnight = isinstance(value, datetime) and value.time() == time()
        return value.date() if is_midnight and is_datetime(self.number_format) == "date" else value


class WorkbookTable:
    """Without `sheet`, it is the first visible one whose header has the `wanted` names."""

    def __init__(self, lines: Lines, wanted: Sequence[str], sheet: str | None) -> None:
        self._name, file = lines.name, lines.rewind()
        if lines.start_bytes.startswith(_OLD_OR_LOCKED):
            raise RequestError(
                f"{self._name} has a password, or is an old .xls file; save it as .xlsx without one"
            )
        with self._read_errors(), closing(_open(file, self._name)) as book:
            choices = self._choices(book, sheet)
            headers = [(each, *self._find_header(each, wanted)) for each in choices]
            chosen, _, place, self.header = max(headers, key=lambda each: each[1])
            self.title: str = chosen.title
            names = set(map(folded, self.header + unique_names(self.header)))
            for name in wanted:
                if folded(name) not in names:
                    where = f"the sheet {self.title!r} of {self._name}"
                    raise missing_column(name, self.header, where)
            rows = list(enumerate(self._cells(chosen, file), 1))
        if len(choices) > 1:
            notice(f"reading the sheet {self.title!r} of {self._name}; --sheet chooses another")
        if any(cells for _, cells in rows[:place]):
            notice(f"the header of {self._name} is row {place + 1}; rows above are left out")
        self.stored = [(number, cells) for number, cells in rows[place + 1 :] if cells]
        width = max((len(cells) for _, cells in self.stored), default=0)
        self.header += [""] * (width - len(self.header))
        self.columns = unique_names(self.header)

    def rows(self, needed: Collection[str] | None = None) -> Iterator[Row]:
        empty = dict.fromkeys(self.columns)
        for number, cells in self.stored:
            filled = {name: cell.shown for name, cell in zip(self.columns, cells, strict=False)}
            yield Row(number, empty | filled)

    def _choices(self, book: Any, name: str | None) -> list[Any]:
        sheets = book.worksheets
        if name is None:
            return [each for each in sheets if each.sheet_state == "visible"] or list(sheets)
        if found := [each for each in sheets if folded(each.title) == folded(name)]:
            return [each for each in found if each.title == name] or found[:1]
        titles = [each.title for each in sheets]
        hint = suggestion(name, titles) or "; name one of those"
        listed = ", ".join(map(repr, titles))
        raise RequestError(f"{self._name} has no sheet {name!r}, only {listed}{hint}")

    @staticmethod
    def _find_header(sheet: Any, wanted: Sequence[str]) -> tuple[int, int, list[str]]:
        """How many of the names it has, its place, and its cells."""
        sheet.reset_dimensions()  # many programs record them wrongly
        first = islice(sheet.iter_rows(), HEADER_ROWS)
        rows = [[cell_text(cell.shown) for cell in _stored(row)] for row in first]
        names = set(map(folded, wanted))
        headers = (
            (len(names & set(map(folded, rows[place] + unique_names(rows[place])))), place)
            for place in header_places(rows)
        )
        found, place = max(headers, key=lambda each: each[0], default=(-1, 0))
        return found, place, rows[place] if rows else []

    def _cells(self, sheet: Any, file: BinaryIO) -> Iterator[list[Cell]]:
        """The library gives either formulas or their values, so a second reader joins at need."""
        values: Iterator[Any] | None = None
        unsaved = []
        for number, row in enumerate(sheet.iter_rows(), 1):
            if number > SHEET_ROWS:
                raise RequestError(f"{self._name} has more rows than a sheet can; save it as CSV")
            formulas = [place for place, cell in enumerate(row) if cell.data_type == "f"]
            if formulas and values is None:
                again = _open(file, self._name, values=True)[sheet.title]
                again.reset_dimensions()
                values = islice(again.iter_rows(), number - 1, None)
            if values is not None:
                row = next(values)
                blank = (row[place] for place in formulas if row[place].value is None)
                unsaved += [cell.coordinate for cell in blank if cell.data_type == "n"]
            yield _stored(row)
        if unsaved:
            warn(
                f"{len(unsaved)} formulas of {self._name}, from {unsaved[0]} on, were saved with "
                "no value, and count as empty; open the file in a spreadsheet, and save it"
            )

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it drops
                yield
        except QilnError:
            raise
        except Exception as error:  # the library raises whatever damaged XML leads to
            raise RequestError(
                f"cannot read {self._name} as a workbook ({first_line(error)}); save it again as "
                ".xlsx, or give --prompts-format if it is something else"
            ) from error


def _open(file: BinaryIO, name: str, values: bool = False) -> Any:
    with ZipFile(file) as archive:
        size = sum(each.file_size for each in archive.infolist() if "media/" not in each.filename)
    if size > MOST_BYTES:
        raise RequestError(
            f"{name} unpacks to more than {size_text(MOST_BYTES)}; save the sheet as CSV"
        )
    return load_workbook(file, read_only=True, data_only=values, keep_links=False)


def _stored(row: Sequence[Any]) -> list[Cell]:
    """Without the empty cells at its end."""
    cells = [
        Cell() if cell.value in (None, "") else Cell(_unescaped(cell.value), cell.number_format)
        for cell in row
    ]
    while cells and cells[-1].value is None:
        cells.pop()
    return cells


def _unescaped(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
