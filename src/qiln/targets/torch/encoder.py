"""The block ops that turn a text into one vector."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln.graph import ops
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Weights


class AddTokenTypes(nn.Module):
    def __init__(self, op: ops.AddTokenTypes, weights: Weights) -> None:
        super().__init__()
        self.table = weights.load(op.table)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        return x + self.table[step.inputs.get("token_type_ids", 0)]


class Pool(nn.Module):
    def __init__(self, op: ops.Pool, weights: Weights) -> None:
        super().__init__()
        self.kind = op.kind

    def forward(self, step: Step, x: Tensor) -> Tensor:
        if self.kind == "none":
            return x
        if self.kind in ("first", "last"):
            merit = step.positions if self.kind == "last" else (step.positions == 0).int()
            return x.take_along_dim(merit.argmax(1)[:, None, None], 1)
        counts = (step.positions >= step.inputs.get("pool_from", 0))[..., None]
        if self.kind == "max":
            return x.masked_fill(~counts, -torch.inf).amax(1, keepdim=True)
        total = x.float().masked_fill(~counts, 0).sum(1, keepdim=True)
        return (total / counts.sum(1, keepdim=True).clamp(min=1)).to(x.dtype)


class Tanh(nn.Module):
    def __init__(self, op: ops.Tanh, weights: Weights) -> None:
        super().__init__()

    def forward(self, step: Step, x: Tensor) -> Tensor:
        return torch.tanh(x)


class UnitLength(nn.Module):
    def __init__(self, op: ops.UnitLength, weights: Weights) -> None:
        super().__init__()

    def forward(self, step: Step, x: Tensor) -> Tensor:
        return functional.normalize(x.float(), dim=-1).to(x.dtype)
