"""Prefill and decode through a package's named tensors, one run at a time."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from QEfficient._loaded import Loaded
from QEfficient._sampler import ACCEPTED, PROBS, TOKENS
from QEfficient.generation._exec_info import padded
from qiln.errors import EngineError, RequestError
from qiln.targets.fixed.signature import PADDING, Array
from qiln.targets.speculative import KEEP

Tensors = dict[str, Array]


def greedy(logits: Array) -> Array:
    """The best token of each row."""
    if not np.isfinite(logits.max(-1)).all():
        raise EngineError("the model gave NaN or infinite logits; its values may overflow float16")
    best: Array = logits.argmax(-1)
    return best


def _chosen(outputs: Tensors, rows: Array) -> Array:
    return outputs[TOKENS][rows, 0, 0] if TOKENS in outputs else greedy(outputs["logits"][rows, 0])


class Stepper:
    """Remembers, for each cache slot, the token that comes next and its position."""

    def __init__(
        self,
        loaded: Loaded,
        pad_id: int,
        stop_ids: Collection[int],
        ctx_len: int,
        sampling_params: Mapping[str, Any],
    ) -> None:
        self._loaded, self._signature = loaded, loaded.program.signature
        self._ctx_len, self._pad_id, self._stop_ids = ctx_len, pad_id, list(stop_ids)
        self._sampling_params = sampling_params
        self._outputs = [x for x in ("logits", TOKENS, PROBS) if x in self._signature.outputs]
        self._slots, width = self._signature.dims("input_ids", -1)
        self._next = {
            "input_ids": np.full((self._slots, width), pad_id, np.int64),
            "position_ids": np.full((self._slots, width), PADDING, np.int64),
            "batch_index": np.arange(self._slots, dtype=np.int64).reshape(-1, 1),
            "lora_ids": np.zeros((self._slots, 1), np.int64),
            KEEP: np.zeros((width, 1), np.int64),
        }
        self.generated_ids = np.full((self._slots, self._ctx_len), pad_id, np.int64)
        self._prompt_lengths = np.full(self._slots, self._ctx_len)  # not known before a prefill
        self.prefilled: Array | None = None  # the `batch_index` of the last prefill
        self.last_run: tuple[Tensors, Tensors] = ({}, {})

    def prefill(
        self, prompts: Sequence[Sequence[int]], first_slot: int, lora_ids: Sequence[int]
    ) -> Tensors:
        """Each row's outputs are those of its own last token, in whichever chunk that lies."""
        rows, width = self._signature.dims("input_ids")
        if not 1 <= len(prompts) <= rows:
            raise RequestError(f"a prefill takes 1 to {rows} prompts, not {len(prompts)}")
        if not 0 <= first_slot <= self._slots - rows:
            raise RequestError(f"decode_batch_id must be 0 to {self._slots - rows}")
        slots, idle = slice(first_slot, first_slot + rows), rows - len(prompts)
        lengths = np.array([*map(len, prompts), *[0] * idle])
        if lengths.max() >= self._ctx_len:
            raise RequestError(
                f"a prompt of {lengths.max()} tokens leaves no room in a context of "
                f"{self._ctx_len}; shorten it, or compile with a larger ctx_len"
            )
        span = -(-lengths.max() // width) * width
        tokens = padded([*prompts, *[[]] * idle], span, self._pad_id)
        positions = np.where(np.arange(span) < lengths[:, None], np.arange(span), PADDING)
        self._next["lora_ids"][slots, 0] = [*lora_ids, *[0] * idle]
        inputs = {name: array[slots] for name, array in self.decode_inputs().items()}
        if KEEP in inputs:
            inputs[KEEP] = np.zeros((1, 1), np.int64)
        self.prefilled = inputs.get("batch_index")
        bindings = map(self._signature.binding, self._outputs)
        outputs = {x.name: np.zeros(self._signature.dims(x.name), x.dtype) for x in bindings}
        if ACCEPTED in inputs:
            inputs[ACCEPTED] = np.full((rows, width), PADDING)
        for start in range(0, span, width):
            inputs["input_ids"] = tokens[:, start : start + width]
            inputs["position_ids"] = positions[:, start : start + width]
            reached = lengths > start
            for name, array in self.run(inputs).items():
                outputs[name][reached] = array[reached]
        first_tokens = np.where(lengths > 0, _chosen(outputs, np.arange(rows)), self._pad_id)
        self._next["input_ids"][slots, 0] = first_tokens
        self._next["position_ids"][slots, 0] = np.where(lengths > 0, lengths, PADDING)
        self._prompt_lengths[slots] = np.where(lengths > 0, lengths, self._ctx_len)
        self.generated_ids[slots] = self._pad_id
        self.generated_ids[slots, 0] = first_tokens
        return outputs

    def decode_inputs(self) -> Tensors:
        known = {**self._next, ACCEPTED: self._next["input_ids"], **self._sampling_params}
        bindings = (self._signature.binding(x) for x in self._signature.feeds if x in known)
        return {each.name: np.array(known[each.name], each.dtype) for each in bindings}

    def next_column(self, name: str) -> Array:
        """A view, so that a caller's changes count."""
        return self._next[name][:, :1]

    def live(self, inputs: Tensors, generation_len: int) -> Array:
        """Which rows have more to do. Those that have stopped get position -1 in `inputs`."""
        tokens, positions = inputs["input_ids"][:, 0], inputs["position_ids"][:, 0]
        # A row that the caller has filled, or taken back, begins where it now stands.
        starts = self._prompt_lengths
        np.minimum(starts, positions, out=starts, where=positions != PADDING)
        positions[np.isin(tokens, self._stop_ids) | (positions + 1 >= self._ctx_len)] = PADDING
        live: Array = (positions != PADDING) & (positions - starts + 1 < generation_len)
        return live

    def decode(self, inputs: Tensors, generation_len: int, most_steps: int | None = None) -> int:
        """Steps until every row has stopped, or has `generation_len` tokens. Updates `inputs`."""
        tokens, positions = inputs["input_ids"][:, 0], inputs["position_ids"][:, 0]
        steps = 0
        while (live := self.live(inputs, generation_len)).any() and steps != most_steps:
            held = positions - self._prompt_lengths + 1
            places = np.where(live[:, None], inputs["position_ids"], PADDING)
            if ACCEPTED in inputs:
                inputs[ACCEPTED] = inputs["input_ids"].copy()
            chosen = _chosen(self.run({**inputs, "position_ids": places}), live)
            steps += 1
            tokens[live] = self.generated_ids[live, held[live]] = chosen
            positions[live] += 1
        self._next.update({name: array.copy() for name, array in inputs.items()})
        return steps

    def run(self, inputs: Tensors) -> Tensors:
        outputs = self._loaded.run(inputs, self._outputs)
        self.last_run = (dict(inputs), outputs)
        return outputs
