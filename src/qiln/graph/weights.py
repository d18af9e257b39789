"""Hands out a checkpoint's tensors by module, checks their shapes, and accounts for every one."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.errors import CheckpointError
from qiln.models.names import WeightNames
from qiln.progress import notice
from qiln.tensor import Tensor, slabs, take_rows

Rows = tuple[tuple[int, int], ...]


class Weights:
    def __init__(self, tensors: Mapping[str, Tensor], names: WeightNames) -> None:
        self._tensors = tensors
        self._names = names
        self._taken: dict[str, Tensor] = {}
        self._duplicates: set[str] = set()
        self._passed_over = set(filter(names.modules.passes_over, tensors))
        self._keys = {names.modules.canonical(key): key for key in sorted(tensors)}

    def has(self, key: str) -> bool:
        """Under this very spelling."""
        return key in self._tensors

    def pass_over(self, module: str) -> None:
        """Accounts for a module that the model does not use, if the checkpoint has it."""
        keys = (self._stored_key(f"{module}.{kind}") for kind in ("weight", "bias"))
        self._passed_over.update(key for key in keys if key is not None)

    def find(self, key: str) -> Tensor | None:
        stored = self._stored_key(key)
        return None if stored is None else self._tensors[stored]

    def take(self, key: str, shape: tuple[int, ...]) -> Tensor:
        stored = self._stored_key(key)
        if stored is None:
            raise CheckpointError(
                f"the checkpoint has no tensor {key}, which its config.json calls for; "
                "it is incomplete, or config.json belongs to another model"
            )
        tensor = self._taken[stored] = self._tensors[stored]
        if tuple(tensor.shape) != shape:
            raise CheckpointError(
                f"the tensor {stored} has the shape {list(tensor.shape)}, but config.json calls "
                f"for {list(shape)}; the two belong to different models"
            )
        return tensor

    def drop_if_equal(self, key: str, original: Tensor) -> bool:
        """Accounts for a tensor that only repeats another, and says whether it does."""
        stored = self._stored_key(key)
        if stored is None or not _equal(self._tensors[stored], original):
            return False
        self._duplicates.add(stored)
        return True

    def account_for(self, other: "Weights") -> None:
        """For what another graph has taken, which is no part of this one's size."""
        self._passed_over -= other._taken.keys()
        self._duplicates |= other._taken.keys()

    def check_all_taken(self, layer_count: int, drop_extra_layers: bool) -> None:
        buffers = tuple(f".{name}" for name in self._names.buffers)
        known = self._taken.keys() | self._duplicates | self._passed_over
        left = [
            key
            for key in sorted(self._tensors.keys() - known)
            if not f".{key}".endswith(buffers) and not self._is_blank_bias(key)
        ]
        extra = {key for key in left if self._layer_of(key) >= layer_count}
        if extra and drop_extra_layers:
            notice(f"Leaving out {len(extra)} tensors of the layers after the first {layer_count}.")
            left = [key for key in left if key not in extra]
        if left:
            listed = ", ".join(left[:3]) + (f" and {len(left) - 3} more" if len(left) > 3 else "")
            raise CheckpointError(
                f"the checkpoint has tensors that its config.json has no place for: {listed}; "
                "it is a modified architecture, or config.json belongs to another model"
            )
        if unused := self._passed_over - self._taken.keys():
            owners = ", ".join(sorted(set(map(self._owner_of, unused))))
            notice(f"Passing over {len(unused)} tensors that Qiln does not use: {owners}.")

    def parameters_by_type(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for tensor in self._taken.values():
            counts[tensor.dtype] += prod(tensor.shape)
        return counts

    def packed_bits(self) -> int:
        """The bits of a code, in most of the packed weights; 0 if none is packed."""
        counts: Counter[int] = Counter()
        for tensor in self._taken.values():
            if packing := (tensor.transpose_of or tensor).packing:
                counts[packing.bits] += prod(tensor.shape)
        return max(counts, key=counts.__getitem__, default=0)

    def _stored_key(self, key: str) -> str | None:
        spellings = key, key.removeprefix(f"{self._names.root}.")
        found = (self._keys.get(self._names.modules.canonical(each)) for each in spellings)
        return next(filter(None, found), None)

    def _is_blank_bias(self, key: str) -> bool:
        """AutoGPTQ used to save a bias of zeros for every module that had none."""
        module, _, kind = key.rpartition(".")
        weight = self._tensors.get(f"{module}.weight")
        if kind != "bias" or weight is None or not (weight.transpose_of or weight).packing:
            return False
        return not self._tensors[key].read().any()

    def _owner_of(self, key: str) -> str:
        owner = self._names.modules.passed_over_around(key)
        return owner or "keys and values of the layers that share another's"

    def _layer_of(self, key: str) -> int:
        local = self._names.modules.canonical(key).removeprefix(f"{self._names.root}.")
        found = re.match(rf"{re.escape(self._names.layers)}\.([0-9]{{1,9}})\.", local)
        return int(found[1]) if found else -1


def derived(
    source: Tensor, shape: tuple[int, ...], change: Callable[[NDArray[Any]], NDArray[Any]]
) -> Tensor:
    """Any change of the values. A packed weight becomes floats."""
    return Tensor(source.name, shape, source.dtype, lambda: change(source.read()))


def pick_rows(source: Tensor, rows: Rows) -> Tensor:
    return take_rows(source, np.concatenate([np.arange(*run) for run in rows]))


def _equal(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    left, right = one.row_reader(), other.row_reader()
    return all(
        np.array_equal(left(rows), right(rows).astype(np.float32))
        for rows in slabs(one.shape[0], prod(one.shape[1:]))
    )
