"""The named tensors of a fixed-shape program, and the shapes that it was compiled for."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.errors import RequestError
from qiln.info import ModelInfo
from qiln.options import Options

Array = NDArray[Any]
SizedShape = tuple[int, list[int]]  # (itemsize, dims)

RETAINED = "_RetainedState"
PADDING = -1  # the position of a token that is not there


def cache_names(layer: int) -> tuple[str, str]:
    return f"past_key.{layer}", f"past_value.{layer}"


def state_name(index: int) -> str:
    return f"past_state.{index}"


def is_state(name: str) -> bool:
    return name.startswith("past_")


@dataclass(frozen=True)
class Binding:
    name: str
    index: int
    dtype: np.dtype[Any]
    is_input: bool
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.dims) * self.dtype.itemsize


@dataclass(frozen=True)
class Signature:
    bindings: tuple[Binding, ...]
    allowed_shapes: tuple[tuple[SizedShape, ...], ...]  # [specialisation][binding]; prefill first
    adapters: int | None = None  # how many are in the graph; None where that cannot be known
    ctx_len: int | None = None  # None leaves it to the shape of the KV cache
    vocab_size: int | None = None  # None leaves it to the shape of a decoder's logits

    @cached_property
    def _by_name(self) -> dict[str, Binding]:
        return {binding.name: binding for binding in self.bindings}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(binding.name for binding in self.bindings if binding.is_input)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(binding.name for binding in self.bindings if not binding.is_input)

    @property
    def result(self) -> str:
        """The output that is not retained."""
        return "output" if "output" in self.outputs else "logits"

    @cached_property
    def states(self) -> tuple[str, ...]:
        """The inputs that the program retains between runs."""
        return tuple(name for name in self.inputs if is_state(name))

    @property
    def context(self) -> int:
        """Of a program that retains something."""
        return self.ctx_len or self.dims(self.states[0])[-2]

    @cached_property
    def feeds(self) -> tuple[str, ...]:
        """The inputs that every run needs."""
        return tuple(name for name in self.inputs if not is_state(name))

    def binding(self, name: str) -> Binding:
        if name not in self._by_name:
            known = ", ".join(key for key in self._by_name if not is_state(key))
            caches = ", and past_key.N and past_value.N" if self.states else ""
            raise RequestError(f"the program has no tensor {name!r}; it has {known}{caches}")
        return self._by_name[name]

    def dims(self, name: str, specialisation: int = 0) -> list[int]:
        return self.allowed_shapes[specialisation][self.binding(name).index][1]

    def check(self, arrays: Mapping[str, Array]) -> int:
        """Returns the specialisation that the arrays' shapes fit."""
        given = {name: list(array.shape) for name, array in arrays.items()}
        choices = range(len(self.allowed_shapes))
        for choice in choices:
            if all(dims == self.dims(name, choice) for name, dims in given.items()):
                return choice
        shown = [name for name in given if not is_state(name) or given[name] != self.dims(name)]
        allowed = " or ".join(str({name: self.dims(name, c) for name in shown}) for c in choices)
        passed = {name: given[name] for name in shown}
        raise RequestError(f"passed shapes {passed} are not compiled in; allowed shapes: {allowed}")

    def accept(
        self, inputs: Mapping[str, Array], outputs: Collection[str], sized: Mapping[str, Array]
    ) -> tuple[int, dict[str, Array]]:
        """Checks one run. Returns its specialisation, and its inputs in the bindings' types."""
        for name in outputs:
            if self.binding(name).is_input:
                raise RequestError(f"{name!r} is an input, so a run cannot return it")
        if missing := [name for name in self.feeds if name not in inputs]:
            raise RequestError(f"this run lacks the input {', '.join(missing)}")
        arrays = {name: self._convert(name, array) for name, array in inputs.items()}
        specialisation = self.check({**arrays, **sized})
        for name, (low, high) in self._ranges.items():
            if arrays[name].min() < low or arrays[name].max() > high:
                raise RequestError(f"{name} holds a value outside {low} to {high}")
        return specialisation, arrays

    def _convert(self, name: str, array: Array) -> Array:
        binding, array = self.binding(name), np.asarray(array)
        if not binding.is_input:
            raise RequestError(f"{name!r} is an output, so a run cannot be given it")
        if not np.can_cast(array.dtype, binding.dtype, "same_kind"):
            raise RequestError(f"{name} must be {binding.dtype}, not {array.dtype}")
        return np.ascontiguousarray(array, binding.dtype)

    @cached_property
    def _ranges(self) -> dict[str, tuple[int, int]]:
        """An index out of range would end a CUDA process, and is undefined on a card."""
        ranges = {"attention_mask": (0, 1), "token_type_ids": (0, 1)}
        if self.vocab_size:
            ranges["input_ids"] = (0, self.vocab_size - 1)
        elif "logits" in self.outputs and len(self.dims("logits")) == 3:
            ranges["input_ids"] = (0, self.dims("logits")[-1] - 1)
        if self.states:
            ranges["position_ids"] = (PADDING, self.context - 1)
            ranges["batch_index"] = (0, self.dims(self.states[0])[0] - 1)
        if self.adapters is not None:
            ranges["lora_ids"] = (0, self.adapters)
        return {name: bounds for name, bounds in ranges.items() if name in self.feeds}


def specialisations(info: ModelInfo, options: Options) -> list[dict[str, int]]:
    """The values of the graph's shape symbols: for prefill, then for decode."""
    rows, chunk, context = options.max_batch, options.prefill_chunk, options.ctx_len
    assert rows and chunk and context, "the options have not been resolved"
    if info.form == "cacheless":
        return [{"batch_size": rows, "seq_len": context}]
    slots = {"full_batch_size": rows} if info.form == "slots" else {}
    prefill = {"batch_size": 1 if slots else rows, "seq_len": chunk, "ctx_len": context, **slots}
    decode = {"batch_size": rows, "seq_len": 1, "ctx_len": context, **slots}
    return [prefill] if prefill == decode else [prefill, decode]


def signature_for(info: ModelInfo, options: Options) -> Signature:
    shapes = [_tensor_shapes(info, symbols) for symbols in specialisations(info, options)]
    bindings = []
    for index, (name, dims) in enumerate(shapes[0].items()):
        is_output = name == info.output_name or name.endswith(RETAINED)
        dtype = np.dtype(np.float32 if is_output or is_state(name) else np.int64)
        bindings.append(Binding(name, index, dtype, not is_output, tuple(dims)))
    allowed = tuple(
        tuple((binding.dtype.itemsize, shape[binding.name]) for binding in bindings)
        for shape in shapes
    )
    context = None if info.kv else options.ctx_len
    return Signature(tuple(bindings), allowed, len(info.adapters), context, info.vocab_size)


def _tensor_shapes(info: ModelInfo, symbols: Mapping[str, int]) -> dict[str, list[int]]:
    rows, length = symbols["batch_size"], symbols["seq_len"]
    shapes = {"input_ids": [rows, length]}
    caches = {}
    if info.form == "cacheless":
        shapes["attention_mask"] = [rows, length]
    else:
        shapes["position_ids"] = [rows, length]
        slots = symbols.get("full_batch_size", rows)
        for layer, kv in enumerate(info.kv):
            for name in cache_names(layer):
                caches[name] = [slots, kv.heads, symbols["ctx_len"], kv.head_dim]
        caches |= {state_name(index): [slots, *shape] for index, shape in enumerate(info.states)}
    shapes.update(caches)
    if info.pooling.token_types:
        shapes["token_type_ids"] = [rows, length]
    if info.pooling.skips_prompt:
        shapes["pool_from"] = [rows, 1]
    if info.form == "slots":
        shapes["batch_index"] = [rows, 1]
    if info.adapters:
        shapes["lora_ids"] = [rows, 1]
    if info.pooled_width:
        tokens = [length] if info.pooling.kind == "none" else []
        shapes[info.output_name] = [rows, *tokens, info.pooled_width]
    else:
        shapes["logits"] = [rows, 1, info.vocab_size]
    shapes.update({name + RETAINED: dims for name, dims in caches.items()})
    return shapes
