"""From a table's rows to prompts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from qiln.batch.entry import BadLine, Cells, Entry, Row
from qiln.batch.prompts import PromptsFile, read_request
from qiln.batch.records import Item
from qiln.batch.tables.delimited import DelimitedTable
from qiln.batch.tables.table import (
    LinesTable,
    Table,
    cell_text,
    find_column,
    folded,
    missing_column,
)
from qiln.batch.tables.template import Template
from qiln.engine.sampling.settings import SAMPLING_NAMES, Sampling
from qiln.errors import OptionError, RequestError
from qiln.progress import notice


class TablePrompts:
    """Without a template, a line of JSON is a request, and a table needs a `prompt` column."""

    def __init__(
        self,
        file: PromptsFile,
        template: str | None,
        adapter_column: str | None,
        has_adapters: bool,
        needs_all_cells: bool,
    ) -> None:
        self._template = Template("{prompt}" if template is None else template)
        self._is_plain, self._file_name = template is None, file.lines.name
        self.table = _open_table(file, self._template.names)
        self._are_requests = self._is_plain and isinstance(self.table, LinesTable)
        self.unit = "line" if isinstance(self.table, LinesTable) else "row"
        self._columns: list[str] = []
        self._adapter_column: str | None = None
        self.names_adapters = self._are_requests and file.format == "jsonl"
        if self._are_requests and adapter_column is not None:
            raise OptionError("with text or JSON Lines, --adapter-column needs --prompt-template")
        if not self._are_requests and self.table.columns:
            self._choose_columns(adapter_column, has_adapters)
        self._needed = None if needs_all_cells else {*self._columns, self._adapter_column or ""}

    def entries(
        self,
        sampling: Sampling,
        adapter: str | None,
        raw: bool,
        chat: Mapping[str, Any] | None = None,
        greedy: Sampling | None = None,
    ) -> Iterator[Item]:
        """As `PromptsFile.entries`, but from the first row at each call."""
        default = Entry(0, "", sampling, adapter, raw, chat=chat or {})
        for row in self.table.rows(self._needed):
            item = (
                read_request(row, default, greedy)
                if self._are_requests
                else self._item(row, default)
            )
            yield replace(item, cells=row.cells)

    def _choose_columns(self, adapter_column: str | None, has_adapters: bool) -> None:
        table, names = self.table, self._template.names
        if self._is_plain and not find_column(table, "prompt") and find_column(table, "messages"):
            names = ["messages"]
        self._columns = [self._column(name) for name in names]
        if adapter_column is not None:
            self._adapter_column = self._column(adapter_column)
        elif has_adapters:
            self._adapter_column = find_column(table, "adapter")
        self.names_adapters = self._adapter_column is not None
        for column in table.columns:
            is_used = column in (*self._columns, self._adapter_column)
            if not is_used and folded(column) in (*SAMPLING_NAMES, "adapter"):
                notice(f"the column {column!r} is copied as data, and sets nothing")

    def _column(self, name: str) -> str:
        if (column := find_column(self.table, name)) is None:
            raise missing_column(name, self.table.header, self._file_name)
        return column

    def _item(self, row: Row, default: Entry) -> Item:
        if row.problem:
            return BadLine(row.number, row.problem)
        try:
            prompt = self._prompt(row.cells)
        except RequestError as error:
            return BadLine(row.number, str(error))
        named = self._adapter_column and cell_text(row.cells.get(self._adapter_column)).strip()
        return replace(default, line=row.number, prompt=prompt, adapter=named or default.adapter)

    def _prompt(self, cells: Cells) -> str | list[Any]:
        for column in self._columns:
            if column not in cells:
                raise RequestError(f"it has no cell for {column!r}; add one, even if it is empty")
        values = [cells[column] for column in self._columns]
        if self._is_plain and isinstance(values[0], list):  # token ids or messages
            return list(map(_without_nulls, values[0]))
        texts = list(map(_prompt_text, values))
        if not any(map(str.strip, texts)):
            empty = " and ".join(map(repr, dict.fromkeys(self._columns)))
            raise RequestError(f"there is nothing in {empty} to make a prompt of")
        return self._template.fill(texts)


def _open_table(file: PromptsFile, names: list[str]) -> Table:
    if file.format == "parquet":
        from qiln.batch.tables.parquet import ParquetTable

        return ParquetTable(file.lines)
    if file.format in ("csv", "tsv"):
        return DelimitedTable(file.lines, names, "\t" if file.format == "tsv" else ",")
    # Text has only the column `prompt`, so a template that names others shows that it is a table.
    if file.format == "text" and file.is_guessed and {*map(folded, names)} != {"prompt"}:
        try:
            return DelimitedTable(file.lines, names, ",")
        except RequestError as error:
            raise RequestError(f"{error}\nA line of plain text is {{prompt}}.") from None
    return LinesTable(file)


def _prompt_text(value: Any) -> str:
    """Some writers of Parquet store text as bytes."""
    try:
        return value.decode() if isinstance(value, bytes) else cell_text(value)
    except UnicodeDecodeError:
        raise RequestError("a cell of the prompt holds bytes that are not UTF-8 text") from None


def _without_nulls(message: Any) -> Any:
    """Parquet gives every message each field that any message has."""
    if not isinstance(message, dict):
        return message
    return {name: value for name, value in message.items() if value is not None}
