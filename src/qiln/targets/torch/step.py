"""What every block op may know of the run that it is part of."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from qiln.info import Output

T = TypeVar("T")


@dataclass
class Step:
    tokens: Tensor  # [rows, length]
    positions: Tensor  # [rows, length]; -1 is padding
    caches: Sequence[Sequence[Tensor]] | None  # per layer, two [slots, heads, ctx_len, head_dim]
    slots: Tensor | None  # [rows]; None when row n uses slot n
    adapters: Tensor | None  # [rows]; None when every row runs the base model
    ctx_len: int
    span: int  # no position reaches this, so attention reads no further
    static: bool  # no shape may depend on a tensor's values, as inside a CUDA graph
    states: Sequence[Tensor] | None = None  # float32 [slots, ...] for each recurrent op
    # The graph's further inputs, by name. One that is left out has its usual value.
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    side_outputs: dict[Output, list[Tensor]] = field(default_factory=dict)  # their columns
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def give(self, name: Output, columns: Tensor) -> None:
        self.side_outputs.setdefault(name, []).append(columns.to(torch.float32, copy=True))

    def row_slots(self) -> Tensor:
        if self.slots is not None:
            return self.slots
        return self.shared(
            "rows", lambda: torch.arange(len(self.tokens), device=self.tokens.device)
        )

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes a mask or table once, for all the layers that need it."""
        if key not in self._shared:
            self._shared[key] = make()
        value: T = self._shared[key]
        return value
