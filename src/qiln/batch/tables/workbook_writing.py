"""Writes a table as a workbook of one sheet, in which no cell is a formula."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, BinaryIO

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from qiln.batch.entry import Cells
from qiln.batch.tables.delimited import DelimitedTable
from qiln.batch.tables.table import LinesTable, Table, cell_text
from qiln.batch.tables.workbook import Cell, WorkbookTable
from qiln.progress import warn

_MOST_CHARACTERS = 32767  # in a cell
_MOST_DIGITS = 15  # that a spreadsheet keeps of a number
_NUMBER = re.compile(r"(?!-0$)-?(0|[1-9][0-9]*)(\.(?P<decimals>[0-9]+))?")
_MOMENT = re.compile(r"(19|[2-9][0-9])[0-9]{2}-[0-9]{2}-[0-9]{2}( [0-9]{2}:[0-9]{2}:[0-9]{2})?")
# What XML cannot hold or would change, and text that only looks like the escape for such.
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_workbook(
    file: BinaryIO, table: Table, added: Sequence[str], rows: Callable[[], Iterator[Cells]]
) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet(table.title if isinstance(table, WorkbookTable) else "Results")
    sheet.freeze_panes = "A2"
    cut = 0

    def written(cell: Cell) -> Any:
        nonlocal cut
        value = _storable(cell.value)
        made = WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            made.data_type = "s"  # the library would make a formula of what begins with =
            cut += len(value) > _MOST_CHARACTERS
        if cell.number_format != "General":
            made.number_format = cell.number_format
        return made

    own_cells = _cell_maker(table, rows)
    with closing(sheet):
        sheet.append([written(Cell(name)) for name in (*table.header, *added)])
        for row in rows():
            cells = [*own_cells(row), *(Cell(row[name]) for name in added)]
            sheet.append(list(map(written, cells)))
    book.save(file)
    if cut:
        warn(
            f"{cut} cells were cut to the {_MOST_CHARACTERS} characters that a workbook allows; "
            "an --output of .csv, .parquet or .jsonl keeps them whole"
        )


def _cell_maker(table: Table, rows: Callable[[], Iterator[Cells]]) -> Callable[[Cells], list[Cell]]:
    """Gives the input's cells of each row in turn."""
    if isinstance(table, WorkbookTable):
        width = len(table.columns)
        stored = (cells + [Cell()] * (width - len(cells)) for _, cells in table.stored)
        return lambda row: next(stored)
    # A column of text gets a type only if each of its cells then still shows the same text.
    typed = set(_may_have_types(table))
    for row in rows() if typed else ():
        typed = {name for name in typed if not row.get(name) or _typed(row[name])}
    return lambda row: [
        (name in typed and _typed(row.get(name) or "")) or Cell(row.get(name))
        for name in table.columns
    ]


def _may_have_types(table: Any) -> list[str]:
    """CSV has nothing but text, and Parquet's dates are read as text."""
    if isinstance(table, DelimitedTable | LinesTable) or not table.columns:
        return table.columns if isinstance(table, DelimitedTable) else []
    kinds = zip(table.columns, map(str, table.schema.types), strict=False)
    return [name for name, kind in kinds if kind.startswith(("date", "timestamp"))]


def _typed(text: str) -> Cell | None:
    if (number := _NUMBER.fullmatch(text)) and sum(map(str.isdigit, text)) <= _MOST_DIGITS:
        decimals = number["decimals"]
        return Cell(float(text), f"0.{'0' * len(decimals)}") if decimals else Cell(int(text), "0")
    if moment := _MOMENT.fullmatch(text):
        with suppress(ValueError):
            if moment[2]:
                return Cell(datetime.fromisoformat(text), "yyyy-mm-dd hh:mm:ss")
            return Cell(date.fromisoformat(text), "yyyy-mm-dd")
    return None


def _storable(value: Any) -> Any:
    """A number that a spreadsheet would round, such as a long id, becomes text."""
    match value:
        case None | bool() | date() | time() | timedelta():
            return value
        case int() | Decimal() if len(Decimal(value).normalize().as_tuple().digits) <= _MOST_DIGITS:
            if abs(value) < 10**_MOST_DIGITS:
                return value
        case float() if abs(value) < float("inf"):
            return value
    text = cell_text(value).encode("utf-8", "backslashreplace").decode()
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text) or None
