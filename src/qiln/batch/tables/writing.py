"""Writes a table's rows with their results, in the format that the output's name asks for."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from qiln.batch.entry import Cells, Entry, Item
from qiln.batch.records import json_line
from qiln.batch.saved import Joined
from qiln.batch.tables.delimited import DelimitedTable
from qiln.batch.tables.fields import schema_fields
from qiln.batch.tables.results import ResultColumns, ResultFields, fields_in_use
from qiln.batch.tables.table import Table, cell_text

# What a spreadsheet would run as a formula: these signs, also at full width or after white space.
_FORMULA = re.compile(r"[\t\r\n]|[\s\0\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_FORMULA_IF_SPLIT = re.compile(r"[,;\t] *[-=+@]")  # some programs split at any of the three
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")  # such as the label -1
_UNUSED_ESCAPE = "\udbff"  # Python 3.10 cannot write NUL without an escape character


def joined_cells(item: Item, record: dict[str, Any], columns: ResultColumns) -> Cells:
    return {**(item.cells or {}), **columns.cells(record)}


def write_table(
    format: str, table: Table, kind: ResultFields, file: BinaryIO, joined: Joined
) -> None:
    """Goes through the rows more than once, since the columns depend on all of them."""
    reply: dict[str, str | None] = {}
    unused = set() if format == "jsonl" else set(kind.others)
    for item, record in joined() if kind.others else ():
        unused.difference_update(fields_in_use(kind, record))
        if isinstance(item, Entry):
            reply |= schema_fields(item.sampling.json_schema)
    columns = ResultColumns(table.columns, kind, reply)
    columns.leave_out(unused)

    def rows() -> Iterator[Cells]:
        return (joined_cells(item, record, columns) for item, record in joined())

    if format == "jsonl":
        file.writelines(map(json_line, rows()))
    elif format == "parquet":
        from qiln.batch.tables.parquet import column_types, write_parquet

        write_parquet(file, table, columns.names, rows(), column_types(rows(), columns.kinds))
    elif format == "xlsx":
        from qiln.batch.tables.workbook_writing import write_workbook

        write_workbook(file, table, columns.names, rows)
    else:
        _write_delimited(file, format, table, columns.names, rows())


def _write_delimited(
    file: BinaryIO, format: str, table: Table, added: Sequence[str], rows: Iterator[Cells]
) -> None:
    delimiter = "\t" if format == "tsv" else ","
    if isinstance(table, DelimitedTable):
        delimiter = ";" if table.uses_semicolons and format == "csv" else delimiter
        file.write(codecs.BOM_UTF8 * table.needs_mark)
    text = codecs.getwriter("utf-8")(file, "backslashreplace")
    usual, quoting = (
        csv.writer(text, delimiter=delimiter, escapechar=_UNUSED_ESCAPE, quoting=each)
        for each in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    )
    usual.writerow([*table.header, *map(_inert, added)])
    for row in rows:
        results = [_inert(row[name]) for name in added]
        writer = quoting if any(map(_FORMULA_IF_SPLIT.search, results)) else usual
        writer.writerow([*(cell_text(row.get(name)) for name in table.columns), *results])


def _inert(value: Any) -> str:
    """A leading apostrophe makes a spreadsheet take a cell as text. Numbers stay numbers."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else cell_text(value)
