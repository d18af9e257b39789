"""What an architecture works with as it undoes the converter: the file's settings and tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from reprlib import repr as brief
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.changes import Change, joined
from qiln.checkpoint.gguf.container import Container
from qiln.errors import CheckpointError, UnsupportedError
from qiln.progress import notice
from qiln.tensor import Tensor, take_matrix, take_rows, transposed

T = TypeVar("T")
Config = dict[str, Any]

MOST_LAYERS = 1024
MOST_EXPERTS = 1024
_REQUIRED: Any = object()
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")


class Conversion:
    """Settings are named without their architecture. A tensor of a layer keeps its `blk.N.`."""

    block_count, fewest_layers = "block_count", 1

    def __init__(self, container: Container, architecture: str) -> None:
        self.path, self._prefix = container.path, f"{architecture}."
        self._settings = {
            key.removeprefix(self._prefix): value
            for key, value in container.metadata.items()
            if key.startswith(self._prefix)
        }
        self._unread = set(self._settings)
        self.converted: dict[str, Tensor] = {}  # a tensor moves here when it is renamed
        blocks = self.get(self.block_count, int)
        # The last blocks may be a draft head's. If all of them are, they count as the layers.
        self.layers = self._blocks = blocks - self.get("nextn_predict_layers", int, 0) or blocks
        if not self.fewest_layers <= self.layers <= blocks <= MOST_LAYERS:
            self.reject(f"its block_count is not from {self.fewest_layers} to {MOST_LAYERS}")
        drafting = tuple(f"blk.{index}." for index in range(self.layers, blocks))
        self.tensors = {k: t for k, t in container.tensors.items() if not k.startswith(drafting)}
        self._drafting = {k: t for k, t in container.tensors.items() if k not in self.tensors}

    def include_draft_block(self) -> None:
        """The first of them is converted like one more layer, but may have tensors to spare."""
        self._blocks = self.layers + 1
        own = [key for key in self._drafting if key.startswith(f"blk.{self.layers}.")]
        self.tensors |= {key: self._drafting.pop(key) for key in own}

    def move(self, old: str, new: str) -> None:
        """Gives another beginning to names that have been converted."""
        for key in [key for key in self.converted if key.startswith(old)]:
            self.put(new + key.removeprefix(old), self.converted.pop(key))

    def states(self, key: str) -> bool:
        return key in self._settings

    def get(self, key: str, kind: type[T], default: Any = _REQUIRED) -> T:
        self._unread.discard(key)
        value = self._settings.get(key, default)
        if value is _REQUIRED:
            self.reject(f"it lacks the setting {self._prefix}{key}")
        if key in self._settings and type(value) is not kind:
            self.reject(f"it has {self._prefix}{key} = {brief(value)}")
        return value  # type: ignore[no-any-return]

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        """Of a setting that is given layer by layer, the one value that is not zero."""
        values = (
            set(self.by_layer(key)) - {0} if self._is_list(key) else {self.get(key, int, default)}
        )
        if len(values) != 1 or not 0 < min(values) < 2**31:
            self.refuse(key)
        return min(values)

    def by_layer(self, key: str) -> list[int]:
        values = self.get(key, list) if self._is_list(key) else [self.get(key, int)] * self.layers
        if len(values) < self.layers or not all(isinstance(value, int) for value in values):
            self.reject(f"its {self._prefix}{key} is not a number for each layer")
        return values[: self.layers]

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer. A number means that the last layer of every so many lacks it."""
        if self._is_list(key):
            return list(map(bool, self.by_layer(key)))
        period = self.size(key, period)
        return [(index + 1) % period > 0 for index in range(self.layers)]

    def require(self, key: str, *supported: Any) -> None:
        if self.states(key) and self._settings[key] not in supported:
            self.refuse(key)
        self._unread.discard(key)

    def ignore(self, *keys: str) -> None:
        self._unread -= set(keys)

    def has(self, name: str) -> bool:
        return bool(self._matching(name))

    def take(self, name: str) -> Tensor:
        if name not in self.tensors:
            self.reject(f"it lacks the tensor {name}")
        return self.tensors.pop(name)

    def drop(self, *names: str) -> None:
        """For tensors that only repeat others."""
        for key in [key for name in names for key in self._matching(name)]:
            del self.tensors[key]

    def shape(self, name: str) -> tuple[int, ...]:
        found = self._matching(name)
        if not found:
            self.reject(f"it lacks the tensor {name}")
        return self.tensors[found[0]].shape

    def factors(self, name: str) -> list[float]:
        """RoPE's divisors, one for each pair of a head's columns."""
        tensor = self.take(f"{name}.weight")
        if len(tensor.shape) != 1 or tensor.shape[0] > 1024:
            self.reject(f"{name} has the shape {list(tensor.shape)}")
        return list(tensor.as_float32().tolist())

    def change(self, name: str, change: Change) -> None:
        """Changes a module's weight and bias, in every layer."""
        for key in self._matching(name):
            self.tensors[key] = change(self.tensors[key])

    def reorder(self, name: str, order: Callable[[int], NDArray[Any]]) -> None:
        """`order` gives, for a number of rows, the GGUF row of each of the checkpoint's."""
        self.change(name, lambda tensor: self._rows(tensor, order))

    def split(self, name: str, sizes: Mapping[str, int]) -> None:
        """Parts a module that the converter fused."""
        for key in self._matching(name):
            tensor, start = self.tensors.pop(key), 0
            if tensor.shape[0] != sum(sizes.values()):
                self.reject_shape(tensor)
            for part, size in sizes.items():
                rows = np.arange(start, start := start + size)
                self.tensors[key.replace(name, part)] = take_rows(tensor, rows)

    def join(self, first: str, second: str, name: str) -> None:
        """Fuses two matrices that the converter parted."""
        for key in self._matching(f"{first}.weight"):
            one, other = self.take(key), self.take(key.replace(first, second))
            if one.shape != other.shape or len(one.shape) != 2:
                self.reject_shape(other)
            self.tensors[key.replace(first, name)] = joined(one, other)

    def transpose(self, name: str) -> None:
        for key in self._matching(f"{name}.weight"):
            if len(self.tensors[key].shape) < 2:
                self.reject_shape(self.tensors[key])
            self.tensors[key] = transposed(self.tensors[key])

    def rename(self, layers: str, names: Mapping[str, str]) -> None:
        """A name stands for a module, or with its ending for one tensor."""
        for key in list(self.tensors):
            found = _IN_LAYER.fullmatch(key)
            local, prefix = (found[2], f"{layers}.{found[1]}.") if found else (key, "")
            module, dot, ending = local.rpartition(".")
            if local in names:
                self.put(prefix + names[local], self.tensors.pop(key))
            elif module in names and ending in ("weight", "bias"):
                self.put(prefix + names[module] + dot + ending, self.tensors.pop(key))

    def unstack(
        self, experts: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
    ) -> None:
        """Gives each expert its own tensors. `experts` has {} for the layer's number."""
        stacks = {"gate": [gate], "up": [up], "gate_up": [gate, up], "down": [down]}
        for stacked, parts in stacks.items():
            for key in filter(_IN_LAYER.fullmatch, self._matching(f"ffn_{stacked}_exps")):
                stack, words = self.take(key), key.split(".")
                count = self.size("expert_count")
                if len(stack.shape) < 2 or not stack.shape[0] == count <= MOST_EXPERTS:
                    self.reject_shape(stack)
                for expert in range(count):
                    matrix, height = take_matrix(stack, expert), stack.shape[1] // len(parts)
                    for place, part in enumerate(parts):
                        own = take_rows(matrix, np.arange(place * height, (place + 1) * height))
                        self.put(f"{experts.format(words[1])}.{expert}.{part}.{words[-1]}", own)

    def put(self, name: str, tensor: Tensor) -> None:
        if name in self.converted:
            self.reject(f"it holds {name} twice")
        self.converted[name] = replace(tensor, name=name)

    def check_all_used(self) -> None:
        if self._unread:
            self.refuse(min(self._unread))
        included = tuple(f"blk.{index}." for index in range(self.layers, self._blocks))
        unknown = [key for key in self.tensors if not key.startswith(included)]
        if left_out := len(self._drafting) + len(self.tensors) - len(unknown):
            notice(f"passing over {left_out} tensors of layers that only draft tokens")
        if unknown:
            raise UnsupportedError(
                f"{self.path} has the tensor {brief(min(unknown))}, for which its "
                "architecture has no place in Qiln; use the model's safetensors release"
            )

    def reject(self, fault: str) -> NoReturn:
        raise CheckpointError(f"{self.path} is damaged: {fault}; fetch or convert it again")

    def refuse(self, key: str) -> NoReturn:
        setting = f"{self._prefix}{key[:100]} = {brief(self._settings.get(key))}"
        raise UnsupportedError(
            f"{self.path} has {setting}, which is not supported; "
            "use the model's safetensors release"
        )

    def _is_list(self, key: str) -> bool:
        return isinstance(self._settings.get(key), list)

    def _matching(self, name: str) -> list[str]:
        places = "", *(f"blk.{index}." for index in range(self._blocks))
        keys = (place + name + ending for place in places for ending in ("", ".weight", ".bias"))
        return [key for key in keys if key in self.tensors]

    def _rows(self, tensor: Tensor, order: Callable[[int], NDArray[Any]]) -> Tensor:
        try:
            return take_rows(tensor, order(tensor.shape[0]).reshape(tensor.shape[0]))
        except ValueError:
            self.reject_shape(tensor)

    def reject_shape(self, tensor: Tensor) -> NoReturn:
        self.reject(f"the shape {list(tensor.shape)} of {tensor.name} does not fit its settings")
