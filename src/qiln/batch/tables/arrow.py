"""An Arrow column as cells, with what Arrow did to nested values undone."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from qiln.batch.tables.table import cell_text

_NO_FRACTION = re.compile(r"\.0+(?![0-9])")  # of a second; how many zeros depends on the unit


def cells_of(column: Any) -> list[Any]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if (readable := _with_times_as_text(kind)) != kind:
        column = column.cast(readable)
    values: list[Any] = column.to_pylist()
    return values if kind == pa.string() else list(map(_restorer(kind), values))


def _is_time(kind: Any) -> bool:
    return bool(pa.types.is_temporal(kind) and not pa.types.is_duration(kind))


def _is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _with_times_as_text(kind: Any) -> Any:
    """Python's own types have no nanoseconds."""
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_with_times_as_text(each.type)) for each in kind])
    if pa.types.is_map(kind):
        parts = [_with_times_as_text(each) for each in (kind.key_type, kind.item_type)]
        return kind if parts == [kind.key_type, kind.item_type] else pa.map_(*parts)
    if _is_list(kind) and (item := _with_times_as_text(kind.value_type)) != kind.value_type:
        return pa.large_list(item)
    return pa.string() if _is_time(kind) else kind


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """From what Arrow gives for a value of this type to what JSON Lines would have held."""
    restore: Callable[[Any], Any]
    if pa.types.is_struct(kind):  # each has every field that any of them has, as a null
        fields = {each.name: _restorer(each.type) for each in kind}

        def restore(value: Any) -> Any:
            return {name: fields[name](item) for name, item in value.items() if item is not None}
    elif pa.types.is_map(kind):
        of_key, of_item = _restorer(kind.key_type), _restorer(kind.item_type)

        def restore(pairs: Any) -> Any:
            return {cell_text(of_key(key)): of_item(item) for key, item in pairs}
    elif _is_list(kind):
        of_each = _restorer(kind.value_type)

        def restore(items: Any) -> Any:
            return list(map(of_each, items))
    elif pa.types.is_floating(kind):
        width = np.dtype(f"float{kind.bit_width}").type

        def restore(number: Any) -> Any:  # 0.1, and not 0.10000000149
            return None if number != number else float(str(width(number)))
    elif _is_time(kind):
        restore = partial(_NO_FRACTION.sub, "")
    else:
        return lambda value: value
    return lambda value: None if value is None else restore(value)
