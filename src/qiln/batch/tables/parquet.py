"""Reads and writes Parquet, a batch of rows at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from itertools import islice
from typing import Any, BinaryIO

from qiln.batch.entry import Cells, Row
from qiln.batch.lines import Lines
from qiln.batch.tables.table import Table, cell_text, unique_names
from qiln.errors import RequestError, UnsupportedError
from qiln.wording import first_line, install_command

try:
    import pyarrow as pa  # type: ignore[import-untyped]
    import pyarrow.parquet as pq  # type: ignore[import-untyped]

    from qiln.batch.tables.arrow import cells_of
except ImportError as error:
    raise UnsupportedError(f"Parquet needs pyarrow: {install_command('tables')}") from error

_BATCH_ROWS = 256
_ROWS_WITH_DICTIONARIES = 8192  # the reader copies a column's whole dictionary into each batch
_BATCH_BYTES = 8 << 20
_READ_BYTES = 1 << 18  # for each column; without a buffer, a whole row group is read at once
_GROUP_BYTES = 16 << 20
_GROUP_ROWS = 1 << 16

_LIST = "list of "  # and then the kind of its items, if it has any
# The kinds of JSON value that each type can hold.
_SCALARS = (
    ({"string"}, pa.string()),
    ({"boolean"}, pa.bool_()),
    ({"integer", "long"}, pa.int64()),
    ({"integer", "number"}, pa.float64()),
    ({"float32"}, pa.float32()),
    ({"date"}, pa.date32()),
    ({"datetime"}, pa.timestamp("us")),
)


class ParquetTable:
    def __init__(self, lines: Lines) -> None:
        self._name = lines.name
        with self._read_errors():
            self._file = pq.ParquetFile(lines.rewind(), buffer_size=_READ_BYTES, pre_buffer=False)
            self.schema = self._file.schema_arrow
        self._lines = lines  # held, because dropping it would close the file
        self._index = _range_index(self.schema, self._file.metadata.num_rows)
        self.header: list[str] = [*self.schema.names, *self._index]
        self.columns = unique_names(self.header)

    def batches(self) -> Iterator[Any]:
        most = _ROWS_WITH_DICTIONARIES if "dictionary<" in str(self.schema.types) else _BATCH_ROWS
        with self._read_errors():
            # One reader for all the groups would hold on to those that it has passed.
            for group in range(self._file.num_row_groups):
                about = self._file.metadata.row_group(group)
                fit = _BATCH_BYTES * about.num_rows // max(about.total_byte_size, 1)
                size = max(min(most, fit), 1)
                for batch in self._file.iter_batches(size, [group], use_threads=False):
                    yield from (
                        batch[at : at + _BATCH_ROWS] for at in range(0, len(batch), _BATCH_ROWS)
                    )

    def rows(self, needed: Collection[str] | None = None) -> Iterator[Row]:
        done = 0
        for batch in self.batches():
            with self._read_errors():
                values: dict[str, Sequence[Any]] = {
                    name: cells_of(column)
                    for name, column in zip(self.columns, batch.columns, strict=False)
                    if needed is None or name in needed
                }
            values |= {name: index[done:] for name, index in self._index.items()}
            for at in range(len(batch)):
                yield Row(done + at + 1, {name: cells[at] for name, cells in values.items()})
            done += len(batch)

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise RequestError(
                f"cannot read {self._name} as Parquet ({first_line(error)}); save it again"
            ) from error


def _range_index(schema: Any, rows: int) -> dict[str, range]:
    """pandas stores an index of evenly spaced numbers only in the file's metadata."""
    with suppress(LookupError, TypeError, ValueError):
        (index,) = schema.pandas_metadata["index_columns"]
        numbers = range(index["start"], index["stop"], index["step"])
        name = "__index_level_0__" if index["name"] is None else str(index["name"])
        is_the_usual = index["name"] is None and numbers == range(rows)
        if len(numbers) == rows and not is_the_usual and name not in schema.names:
            return {name: numbers}
    return {}


def column_types(rows: Iterable[Cells], declared: Mapping[str, str]) -> dict[str, Any]:
    """For JSON values. A column whose values no one type holds is left out: it becomes text."""
    kinds: dict[str, set[str]] = defaultdict(set, {name: {kind} for name, kind in declared.items()})
    for row in rows:
        for name, value in row.items():
            if declared.get(name) != "list of float32":  # a vector is long, and always fits
                kinds[name] |= _kinds(value)
    return {name: found for name, each in kinds.items() if (found := _type(each)) is not None}


def _kinds(value: Any) -> set[str]:
    match value:
        case None:
            return set()
        case bool():
            return {"boolean"}
        case int() if -(2**63) <= value < 2**63:
            return {"integer" if abs(value) <= 2**53 else "long"}  # a float would round a long
        case float():
            return {"number"}
        case str():
            return {"string"}
        case date():  # from a workbook
            return {type(value).__name__}
        case list():
            return {_LIST, *(_LIST + kind for item in value for kind in _kinds(item))}
    return {"other"}


def _type(kinds: set[str]) -> Any:
    if kinds and all(kind.startswith(_LIST) for kind in kinds):
        item = _type({kind.removeprefix(_LIST) for kind in kinds} - {""})
        return None if item is None else pa.list_(item)
    return next((found for holds, found in _SCALARS if kinds <= holds), None)


def write_parquet(
    file: BinaryIO,
    table: Table,
    added: Sequence[str],
    rows: Iterator[Cells],
    types: Mapping[str, Any],
) -> None:
    """Columns that come from Parquet are copied as they are, and never pass through Python."""
    source = table if isinstance(table, ParquetTable) else None
    names = added if source else [*table.columns, *added]
    schema, batches = (source.schema, source.batches()) if source else (pa.schema([]), None)
    for name in names:
        schema = schema.append(pa.field(_encodable(name), types.get(name, pa.string())))
    with pq.ParquetWriter(file, schema) as writer:
        group: list[Any] = []
        count = size = 0
        while True:
            copied = next(batches, None) if batches else None
            if not (block := list(islice(rows, _BATCH_ROWS if copied is None else len(copied)))):
                break
            arrays = [_array([row.get(name) for row in block], types.get(name)) for name in names]
            arrays[:0] = () if copied is None else copied.columns
            arrays = list(map(_sharing, arrays, group[-1].columns)) if group else arrays
            group.append(pa.RecordBatch.from_arrays(arrays, schema=schema))
            # Each group stores the dictionaries again, so it must be larger than they are.
            shared = sum(map(_dictionary_bytes, arrays))
            count, size = count + len(block), size + group[-1].nbytes - shared
            if size >= shared and (size >= _GROUP_BYTES or count >= _GROUP_ROWS):
                writer.write_table(pa.Table.from_batches(group))
                group, count, size = [], 0, 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _dictionary_bytes(array: Any) -> int:
    return int(array.dictionary.nbytes) if pa.types.is_dictionary(array.type) else 0


def _sharing(array: Any, before: Any) -> Any:
    """Holds one copy of a dictionary, where the reader gave one for each batch."""
    if pa.types.is_dictionary(array.type) and array.dictionary.equals(before.dictionary):
        is_ordered = array.type.ordered
        return pa.DictionaryArray.from_arrays(array.indices, before.dictionary, ordered=is_ordered)
    return array


def _array(values: list[Any], kind: Any) -> Any:
    if kind is None:
        values, kind = [None if each is None else cell_text(each) for each in values], pa.string()
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:
        return pa.array(_encodable(values), kind)


def _encodable(value: Any) -> Any:
    """A lone surrogate, which only JSON can spell, keeps that spelling."""
    if isinstance(value, list):
        return list(map(_encodable, value))
    return value.encode("utf-8", "backslashreplace").decode() if isinstance(value, str) else value
