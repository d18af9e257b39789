"""`TextGeneration`'s queue, stepped by hand: each prompt takes a slot as soon as one is free."""

from collections import deque
from collections.abc import Callable
from time import perf_counter

import numpy as np

from QEfficient.generation._stepping import Stepper


class SlotQueue:
    def __init__(self, stepper: Stepper, encode: Callable[[str], list[int]]) -> None:
        self._stepper, self._encode = stepper, encode
        self._rows: list[np.ndarray] = []  # each prompt's ids, in the order of the queue
        self._owners: dict[int, int] = {}  # the prompt that is in each busy slot

    @property
    def generated_ids(self) -> np.ndarray:
        self._collect()
        return np.array(self._rows, np.int64).reshape(-1, self._stepper.generated_ids.shape[1])

    def fill(self, prompts: deque[str], lora_id: int) -> None:
        """Prefills a prompt into each free slot. One that is refused stays in the queue."""
        for slot in range(len(self._stepper.generated_ids)):
            if prompts and slot not in self._owners:
                self._stepper.prefill([self._encode(prompts[0])], slot, [lora_id])
                prompts.popleft()
                self._owners[slot] = len(self._rows)
                self._rows.append(self._stepper.generated_ids[slot].copy())

    def drain(self, prompts: deque[str], generation_len: int, lora_id: int) -> float:
        """Decodes until every prompt is done. Returns the seconds that refills took."""
        paused = 0.0
        while self._owners or prompts:
            inputs = self._stepper.decode_inputs()
            live = self._stepper.live(inputs, generation_len)
            self._collect()
            self._owners = {slot: row for slot, row in self._owners.items() if live[slot]}
            if prompts and len(self._owners) < len(live):
                start = perf_counter()
                self.fill(prompts, lora_id)
                paused += perf_counter() - start
            else:
                self._stepper.decode(inputs, generation_len, most_steps=1)
        return paused

    def _collect(self) -> None:
        for slot, row in self._owners.items():
            self._rows[row][:] = self._stepper.generated_ids[slot]
