"""Reads CSV and TSV as spreadsheets save them. Every cell stays the text that it was."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from reprlib import repr as brief

from qiln.batch.entry import Row
from qiln.batch.lines import DAMAGE, MAX_LINE_CHARACTERS, Lines
from qiln.batch.tables.table import (
    HEADER_ROWS,
    filled,
    folded,
    header_places,
    missing_column,
    unique_names,
)
from qiln.errors import RequestError
from qiln.progress import notice, warn

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not have
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # Excel's way to name the delimiter


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    rows: list[list[str]]  # the first of the file
    place: int  # of the header among them

    @property
    def header(self) -> list[str]:
        return self.rows[self.place]


class DelimitedTable:
    """The header is the first row with the `wanted` names, which also tells the delimiter."""

    def __init__(self, lines: Lines, wanted: Sequence[str], delimiter: str) -> None:
        """`delimiter` is the one to try first."""
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        self._lines, self._skips_spaces, self._has_told = lines, False, False
        self._is_tsv = delimiter == "\t"
        self._sep_line = _SEP_LINE.fullmatch(next(lines.as_written(), "").lstrip("\ufeff"))
        delimiters = self._sep_line[1] if self._sep_line else delimiter + _DELIMITERS
        layout = self._find_header(delimiters, wanted)
        self._delimiter, self._header_number = layout.delimiter, layout.place + 1
        if len(layout.header) == 1 and not self._sep_line:
            self._delimiter = _ONE_COLUMN  # a comma in its cells is then text, quoted or not
        # As typed by hand: `id, body`.
        begun = [row[1:] for row in layout.rows[layout.place :] if filled(row)][:2]
        spaced = [cell[:1] in " " for row in begun for cell in row]
        self._skips_spaces = 2 * sum(spaced) >= len(spaced) and all(
            cell[:1] == " " for cell in layout.header[1:] or [""]
        )
        self.header = self._first_rows(self._delimiter)[layout.place]
        self.columns = unique_names(self.header)
        if DAMAGE.search("".join(self.header)):
            raise RequestError(f"the header of {lines.name} is {lines.undecodable()}")
        if any(map(filled, layout.rows[: layout.place])):
            notice(f"the header of {lines.name} is row {layout.place + 1}; rows above are left out")
        # The spreadsheet that saved this file needs the same to open the results.
        self.uses_semicolons = self._delimiter == ";" and not self._sep_line
        self.needs_mark = not lines.is_plain_utf8

    def rows(self, needed: Collection[str] | None = None) -> Iterator[Row]:
        """Numbered as in a spreadsheet. A short row lacks its last cells."""
        width = len(self.columns)
        numbered = enumerate(self._records(self._delimiter, width), 1)
        for number, (cells, problem) in islice(numbered, self._header_number, None):
            if not filled(cells) and not problem:
                continue
            if DAMAGE.search("".join(cells)):
                problem = str(self._lines.undecodable())
                cells = [DAMAGE.sub("\ufffd", cell) for cell in cells]
            elif filled(cells[width:]):
                problem = problem or (
                    f"it has {len(cells)} cells for {width} columns, so {brief(cells[width:])} is "
                    f"left over; put quotes round a cell that holds {self._delimiter!r}"
                )
            elif width > 1 and cells == self.header:
                problem = "it repeats the header; remove it"
            yield Row(number, dict(zip(self.columns, cells, strict=False)), problem)

    def _find_header(self, delimiters: str, wanted: Sequence[str]) -> _Layout:
        names, layouts = set(map(folded, wanted)), []
        for delimiter in dict.fromkeys(delimiters):
            rows = self._first_rows(delimiter)
            layouts += [_Layout(delimiter, rows, place) for place in header_places(rows)]
        if not layouts:
            raise RequestError(f"{self._lines.name} is empty; a table needs a row of names")

        def found(layout: _Layout) -> set[str]:
            return names & set(map(folded, layout.header + unique_names(layout.header)))

        best = max(layouts, key=lambda each: (len(found(each)), _has_columns(each), -each.place))
        if DAMAGE.search("".join(best.header)):
            return best
        for name in wanted:
            if folded(name) not in found(best):
                raise missing_column(name, best.header, f"{self._lines.name}, read as CSV,")
        return best

    def _first_rows(self, delimiter: str) -> list[list[str]]:
        return [cells for cells, _ in islice(self._records(delimiter), HEADER_ROWS)]

    def _records(self, delimiter: str, width: int = 0) -> Iterator[tuple[list[str], str | None]]:
        """After a stray quote it goes on from the next line, so that the quote swallows no row."""
        lines = islice(self._lines.as_written(), bool(self._sep_line), None)
        again: deque[str] = deque()
        taken: list[str] = []

        def next_line() -> str:
            line = again.popleft() if again else next(lines, "")
            if not taken:  # joined files have a byte order mark inside; DOS ones end with Ctrl-Z
                line = "\n" if line == "\x1a" else line.removeprefix("\ufeff")
            taken.append(line)
            return line

        while True:
            reader = csv.reader(
                iter(next_line, ""),
                delimiter=delimiter,
                skipinitialspace=self._skips_spaces,
                strict=True,
            )
            try:
                for cells in reader:
                    if len(taken) > 1 and self._are_rows(taken, delimiter, width):
                        raise csv.Error
                    taken.clear()
                    yield cells, None
                return
            except csv.Error:
                line, *rest = taken
                again.extendleft(reversed(rest))
                taken.clear()
                yield _unquoted(line, delimiter, width)

    def _are_rows(self, lines: list[str], delimiter: str, width: int) -> bool:
        """Whether quotes that seem to hold a cell of several lines are only text.

        Many programs write TSV with no quoting at all. Then the lines on which the quotes open and
        close are both whole rows, which in a quoted file takes tabs inside the cell.
        """
        if width == 1 and self._is_tsv and not self._has_told:
            self._has_told = True
            warn(
                f"{self._lines.name} has one column, and quotes that join its lines from "
                f"{brief(lines[0].strip())} on; --prompts-format text keeps them apart"
            )
        ends = lines[0].count("\t") + 1, lines[-1].count("\t") + 1
        return delimiter == "\t" and ends == (width, width) and '""' not in "".join(lines)


def _unquoted(line: str, delimiter: str, width: int) -> tuple[list[str], str | None]:
    """For a line that is not sound CSV. Pairs of quotes are then text, as in `"No," he said`."""
    cells, problem = line.rstrip("\r\n").split(delimiter), None
    if len(line) > MAX_LINE_CHARACTERS:
        problem = f"it is over the limit of {MAX_LINE_CHARACTERS} characters"
    elif delimiter == "\t" and len(cells) == width:
        pass  # a whole row of a file without quoting
    elif any(cell.count('"') % 2 for cell in cells):
        problem = 'a quote is not closed; put quotes round the cell, and write "" for one inside it'
    return cells, problem


def _has_columns(layout: _Layout) -> bool:
    """Whether it has several names, and most of the rows below have several cells."""
    below = [row for row in layout.rows[layout.place + 1 :] if filled(row)]
    fitting = sum(len(row) > 1 for row in below)
    return filled(layout.header) > 1 and 2 * fitting >= len(below)
