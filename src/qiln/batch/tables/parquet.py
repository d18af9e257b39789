"""Reads and writes Parquet, a batch of rows at a time. Only this module imports pyarrow."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, islice
from typing import Any, BinaryIO

from qiln.batch.entry import Cells, Row
from qiln.batch.lines import Lines
from qiln.batch.tables.table import Table, cell_text, unique_names
from qiln.errors import RequestError, UnsupportedError
from qiln.wording import first_line

try:
    import pyarrow as pa  # type: ignore[import-untyped]
    import pyarrow.parquet as pq  # type: ignore[import-untyped]
except ImportError as error:
    raise UnsupportedError("Parquet needs pyarrow: pip install 'qiln[tables]'") from error

_BATCH_ROWS = 256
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
)


class ParquetTable:
    def __init__(self, lines: Lines) -> None:
        self._name = lines.name
        with self._read_errors():
            self._file = pq.ParquetFile(lines.rewind(), buffer_size=_READ_BYTES, pre_buffer=False)
            self.schema = self._file.schema_arrow
        self._lines = lines  # held, because dropping it would close the file
        self.header: list[str] = self.schema.names
        self.columns = unique_names(self.header)

    def batches(self) -> Iterator[Any]:
        with self._read_errors():
            # One reader for all the groups would hold on to those that it has passed.
            for group in range(self._file.num_row_groups):
                batches = self._file.iter_batches(_BATCH_ROWS, [group], use_threads=False)
                yield from filter(len, batches)

    def rows(self, needed: Collection[str] | None = None) -> Iterator[Row]:
        numbers = count(1)
        for batch in self.batches():
            with self._read_errors():
                values = {
                    name: _values(column)
                    for name, column in zip(self.columns, batch.columns, strict=True)
                    if needed is None or name in needed
                }
            for at in range(len(batch)):
                yield Row(next(numbers), {name: cells[at] for name, cells in values.items()})

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise RequestError(
                f"cannot read {self._name} as Parquet ({first_line(error)}); save it again"
            ) from error


def _values(column: Any) -> list[Any]:
    if pa.types.is_temporal(column.type) and not pa.types.is_duration(column.type):
        column = column.cast(pa.string())  # Python's own types have no nanoseconds
    elif pa.types.is_float32(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # 0.1, and not 0.10000000149
    values: list[Any] = column.to_pylist()
    return [None if isinstance(value, float) and value != value else value for value in values]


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
        group, size = [], 0
        while True:
            copied = next(batches, None) if batches else None
            if not (block := list(islice(rows, _BATCH_ROWS if copied is None else len(copied)))):
                break
            arrays = [_array([row.get(name) for row in block], types.get(name)) for name in names]
            arrays[:0] = () if copied is None else copied.columns
            group.append(pa.RecordBatch.from_arrays(arrays, schema=schema))
            size += group[-1].nbytes
            if size >= _GROUP_BYTES or len(group) * _BATCH_ROWS >= _GROUP_ROWS:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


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
