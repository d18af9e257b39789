"""From a table's rows to prompts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from reprlib import repr as brief
from typing import Any

from qiln.batch.entry import BadLine, Cells, Entry, Item, Row
from qiln.batch.prompts import CHAT_FIELDS, PromptsFile, messages_in, nested_in, read_request
from qiln.batch.tables.delimited import DelimitedTable
from qiln.batch.tables.table import (
    LinesTable,
    Table,
    cell_text,
    find_column,
    folded,
    missing_column,
    normalised,
)
from qiln.batch.tables.template import Template
from qiln.chat.history import user_message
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
        image_column: str | None = None,
    ) -> None:
        self._template = Template("{prompt}" if template is None else template, bool(image_column))
        self._is_plain, self._file_name = template is None, file.lines.name
        self._may_have_messages = self._is_plain and image_column is None
        self.table = self._open(file, [*self._template.names, *filter(None, [image_column])])
        self._are_requests = self._may_have_messages and isinstance(self.table, LinesTable)
        self.unit = "line" if isinstance(self.table, LinesTable) else "row"
        self.columns: list[str] = []  # those that the template names
        self._adapter_column: str | None = None
        self._image_column: str | None = None
        self._messages_column: str | None = None
        self._tools_column: str | None = None
        self.names_adapters = self._are_requests and file.format == "jsonl"
        if self._are_requests and adapter_column is not None:
            raise OptionError("with text or JSON Lines, --adapter-column needs --prompt-template")
        if not self._are_requests and self.table.columns:
            self._choose_columns(adapter_column, has_adapters, image_column)
        self._needed = None if needs_all_cells else self._used()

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

    def _open(self, file: PromptsFile, names: list[str]) -> Table:
        try:
            return open_table(file, names)
        except RequestError as error:
            if not self._may_have_messages or file.format not in ("csv", "tsv", "xlsx"):
                raise
            try:
                return open_table(file, ["messages"])
            except RequestError:
                raise error from None

    def _used(self) -> set[str]:
        others = self._adapter_column, self._image_column, self._messages_column, self._tools_column
        return {*self.columns, *filter(None, others)}

    def _choose_columns(
        self, adapter_column: str | None, has_adapters: bool, image_column: str | None
    ) -> None:
        table, names = self.table, self._template.names
        if self._may_have_messages and (messages := find_column(table, "messages")):
            self._messages_column, self._tools_column = messages, find_column(table, "tools")
            names = names if find_column(table, "prompt") else []
        self.columns = [self._column(name) for name in names]
        if image_column is not None:
            self._image_column = self._column(image_column)
        if adapter_column is not None:
            self._adapter_column = self._column(adapter_column)
        elif has_adapters:
            self._adapter_column = find_column(table, "adapter")
        self.names_adapters = self._adapter_column is not None
        for column in table.columns:
            is_setting = folded(column) in (*SAMPLING_NAMES, *CHAT_FIELDS, "adapter")
            if is_setting and column not in self._used():
                notice(f"the column {column!r} is copied as data, and sets nothing")

    def _column(self, name: str) -> str:
        if (column := find_column(self.table, name)) is None:
            raise missing_column(name, self.table.header, self._file_name)
        return column

    def _item(self, row: Row, default: Entry) -> Item:
        if row.problem:
            return BadLine(row.number, row.problem)
        cells, chat = row.cells, default.chat
        try:
            if self._has_messages(cells):
                prompt: Any = normalised(messages_in(cells[self._messages_column or ""]))
                if tools := nested_in(cells.get(self._tools_column or "")):
                    chat = {**chat, "tools": normalised(tools)}
            else:
                prompt = self._prompt(cells)
        except RequestError as error:
            return BadLine(row.number, str(error))
        named = self._adapter_column and cell_text(cells.get(self._adapter_column)).strip()
        adapter = named or default.adapter
        return Entry(row.number, prompt, default.sampling, adapter, default.raw, chat=chat)

    def _has_messages(self, cells: Cells) -> bool:
        """A row's `prompt` comes first, if it has one."""
        if self._messages_column not in cells:
            return False
        has_prompt = any(cell_text(cells.get(column)).strip() for column in self.columns)
        return not self.columns or (not has_prompt and bool(cells[self._messages_column]))

    def _prompt(self, cells: Cells) -> str | list[Any]:
        # JSON Lines leaves out a key where other tables have an empty cell.
        for column in self.columns:
            if column not in cells and not isinstance(self.table, LinesTable):
                raise RequestError(f"it has no cell for {column!r}; add one, even if it is empty")
        values = [normalised(cells.get(column)) for column in self.columns]
        if self._may_have_messages and values and isinstance(values[0], list):
            return values[0]  # token ids or messages
        texts = list(map(_prompt_text, values))
        if self._image_column is not None:
            pictures = _pictures(cells.get(self._image_column), self._image_column)
            return [user_message(self._template.fill(texts), pictures)]
        if not any(map(str.strip, texts)):
            empty = " and ".join(map(repr, dict.fromkeys(self.columns or ["messages"])))
            raise RequestError(f"there is nothing in {empty} to make a prompt of")
        return self._template.fill(texts)


def open_table(file: PromptsFile, names: list[str]) -> Table:
    if file.format == "parquet":
        from qiln.batch.tables.parquet import ParquetTable

        return ParquetTable(file.lines)
    if file.format == "xlsx":
        from qiln.batch.tables.workbook import WorkbookTable

        return WorkbookTable(file.lines, names, file.sheet)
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


def _pictures(cell: Any, column: str) -> list[str | bytes]:
    """A path, a file's bytes, the object in which Hugging Face's datasets has them, or a list."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = nested_in(cell)
    pictures = []
    for each in cell if isinstance(cell, list) and cell else [cell]:
        picture = (each.get("bytes") or each.get("path")) if isinstance(each, dict) else each
        picture = picture.strip() if isinstance(picture, str) else picture
        if not (picture and isinstance(picture, str | bytes)):
            held = brief(each) if picture else "nothing"
            raise RequestError(f"there is {held} in {column!r}; give the path of a picture")
        pictures.append(picture)
    return pictures
