"""Moves the graph's weights to a device, and projects with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln import tensor
from qiln.graph import ops


class Weights:
    """Loads each weight once, so that tied ones stay tied."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._loaded: dict[str, nn.Parameter] = {}

    def load(self, weight: tensor.Tensor) -> nn.Parameter:
        if weight.name not in self._loaded:
            self._loaded[weight.name] = self.keep(_read(weight))
        return self._loaded[weight.name]

    def optional(self, weight: tensor.Tensor | None) -> nn.Parameter | None:
        return None if weight is None else self.load(weight)

    def stack(self, weights: Sequence[tensor.Tensor]) -> nn.Parameter:
        return self.keep(torch.stack([_read(weight) for weight in weights]))

    def keep(self, values: Any, dtype: torch.dtype | None = None) -> nn.Parameter:
        moved = torch.as_tensor(values).to(self.device, dtype or self.dtype)
        return nn.Parameter(moved, requires_grad=False)


def _read(weight: tensor.Tensor) -> Tensor:
    values = np.array(weight.read(), order="C")  # a copy: the mapped file is read-only
    if weight.dtype == "bfloat16":  # which torch cannot take from numpy
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


class Lora(nn.Module):
    """What each row's adapter adds at one site."""

    def __init__(self, bank: ops.LoraBank, weights: Weights) -> None:
        super().__init__()
        self.a = weights.keep(_read(bank.a))
        self.b = weights.keep(_read(bank.b).float() * torch.tensor(bank.scales)[:, None, None])

    def forward(self, x: Tensor, adapters: Tensor) -> Tensor:
        return x @ self.a[adapters].mT @ self.b[adapters].mT

    def look_up(self, tokens: Tensor, adapters: Tensor) -> Tensor:
        return self.a[adapters[:, None], :, tokens] @ self.b[adapters].mT


class Projection(nn.Module):
    def __init__(self, projection: ops.Projection, weights: Weights) -> None:
        super().__init__()
        self.weight = weights.load(projection.weight)
        self.bias = weights.optional(projection.bias)
        self.lora = Lora(projection.lora, weights) if projection.lora else None

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        y = functional.linear(x, self.weight, self.bias)
        if self.lora is not None and adapters is not None:
            y += self.lora(x, adapters)
        return y
