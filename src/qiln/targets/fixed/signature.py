"""The named tensors of a fixed-shape program, and the shapes that it was compiled for."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.errors import RequestError
from qiln.graph.interface import TensorType, input_tensors, output_shape
from qiln.info import GraphInfo, ModelInfo
from qiln.options import Options

Array = NDArray[Any]
SizedShape = tuple[int, list[int]]  # (itemsize, dims)

RETAINED = "_RetainedState"
PADDING = -1  # the position of a token that is not there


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

    @cached_property
    def results(self) -> tuple[str, ...]:
        """The outputs that are not retained."""
        return tuple(name for name in self.outputs if not is_state(name))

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
        ranges = {"attention_mask": (0, 1), "token_type_ids": (0, 1), "row_mask": (0, 1)}
        if self.vocab_size:
            ranges["input_ids"] = (0, self.vocab_size - 1)
        elif "logits" in self.outputs and len(self.dims("logits")) == 3:
            ranges["input_ids"] = (0, self.dims("logits")[-1] - 1)
        if self.states:
            ranges["position_ids"] = ranges["rotary_positions"] = (PADDING, self.context - 1)
            ranges["batch_index"] = (0, self.dims(self.states[0])[0] - 1)
        if self.adapters is not None:
            ranges["lora_ids"] = (0, self.adapters)
        return {name: bounds for name, bounds in ranges.items() if name in self.feeds}


def specialisations(graph: GraphInfo, options: Options) -> list[dict[str, int]]:
    """The values of the graph's shape symbols: for prefill, then for decode."""
    rows, chunk, context = options.max_batch, options.prefill_chunk, options.ctx_len
    assert rows and chunk and context, "the options have not been resolved"
    if graph.form == "cacheless":
        return [{"batch_size": rows, "seq_len": context}]
    slots = {"full_batch_size": rows} if graph.form == "slots" else {}
    prefill = {"batch_size": 1 if slots else rows, "seq_len": chunk, "ctx_len": context, **slots}
    decode = {"batch_size": rows, "seq_len": 1, "ctx_len": context, **slots}
    return [prefill] if prefill == decode else [prefill, decode]


def signature_for(info: ModelInfo, graph: GraphInfo, options: Options) -> Signature:
    inputs = input_tensors(info, graph)
    tensors = dict(inputs)
    for output, name in info.output_tensors(graph).items():
        tensors[name] = TensorType(
            "float32", output_shape(graph, graph.outputs[output], options.ctx_len)
        )
    tensors |= {name + RETAINED: each for name, each in inputs.items() if is_state(name)}
    allowed = tuple(
        tuple(
            (np.dtype(dtype).itemsize, [symbols[x] if isinstance(x, str) else x for x in shape])
            for dtype, shape in tensors.values()
        )
        for symbols in specialisations(graph, options)
    )
    bindings = tuple(
        Binding(name, index, np.dtype(each.dtype), name in inputs, tuple(allowed[0][index][1]))
        for index, (name, each) in enumerate(tensors.items())
    )
    context = None if graph.kv else options.ctx_len
    return Signature(bindings, allowed, len(info.adapters), context, info.vocab_size)
