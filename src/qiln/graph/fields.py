"""Flattens an op to named leaves, such as "projection.weight", and builds it again from them.

This is how an op becomes the attributes and inputs of a function call, with no code per op.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from qiln.tensor import Tensor

T = TypeVar("T")
Leaf = Tensor | str | int | float | tuple[float, ...] | tuple[int, ...]


def leaves(item: Any, path: str = "") -> Iterator[tuple[str, Leaf]]:
    """The fields of nested dataclasses, by dotted path. A field that is None is left out."""
    children = _children(item)
    if children is None:
        yield path, item
        return
    for key, child in children.items():
        if child is not None:
            yield from leaves(child, f"{path}.{key}" if path else key)


def rewrite(item: T, change: Callable[[Any], Any]) -> T:
    """Applies `change` to every leaf and every nested dataclass, from the inside out."""
    children = _children(item)
    changed: Any = item
    if children is not None:
        new = {key: rewrite(child, change) for key, child in children.items()}
        changed = tuple(new.values()) if isinstance(item, tuple) else replace(changed, **new)
    result: T = change(changed)
    return result


def with_float32_settings(item: T) -> T:
    """Rounds settings as ONNX attributes are rounded, so that a graph reads back equal."""

    def rounded(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return float(np.float32(leaf))
        if isinstance(leaf, tuple) and leaf and isinstance(leaf[0], float):
            return tuple(np.array(leaf, np.float32).tolist())
        return leaf

    return rewrite(item, rounded)


def from_leaves(kind: type[T], flat: Mapping[str, Any]) -> T:
    """The inverse of `leaves`. A missing leaf takes its default; a ValueError names a wrong one."""
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        *parents, key = path.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
            if not isinstance(branch, dict):
                raise ValueError(f"{path} is not a setting")
        branch[key] = leaf
    built: T = _build(kind, tree, kind.__name__)
    return built


def _children(item: Any) -> dict[str, Any] | None:
    if isinstance(item, tuple) and item and is_dataclass(item[0]):
        return {str(index): child for index, child in enumerate(item)}
    if is_dataclass(item) and not isinstance(item, Tensor):
        return {field.name: getattr(item, field.name) for field in fields(item)}
    return None


_hints: Callable[[Any], dict[str, Any]] = functools.cache(get_type_hints)


def _build(kind: Any, value: Any, path: str) -> Any:
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # only ever "X | None"
        return None if value is None else _build(options[0], value, path)
    if origin is Literal and isinstance(value, str) and value in options:
        return value
    if origin is tuple and isinstance(value, dict | tuple):
        if isinstance(value, dict):
            value = [value.get(str(index)) for index in range(len(value))]
        kinds = options[:1] * len(value) if options[-1] is ... else options
        if len(kinds) == len(value):
            return tuple(_build(*pair, path) for pair in zip(kinds, value, strict=True))
    if kind is not Tensor and is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind)
        if unknown := value.keys() - {field.name for field in fields(kind)}:
            raise ValueError(f"{path}.{min(unknown)} is not a setting")
        built = {
            field.name: _build(hints[field.name], value.get(field.name), f"{path}.{field.name}")
            for field in fields(kind)
            if field.name in value or field.default is MISSING
        }
        return kind(**built)  # type: ignore[operator]
    if kind is bool and value in (0, 1):
        return bool(value)
    if type(value) is kind and (kind is not float or math.isfinite(value)):
        return value
    raise ValueError(f"{path} is missing or has a wrong value")
