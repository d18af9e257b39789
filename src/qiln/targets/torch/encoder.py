"""The block ops that only encoders and towers have."""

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


class AddTableRows(nn.Module):
    def __init__(self, op: ops.AddTableRows, weights: Weights) -> None:
        super().__init__()
        self.table = weights.load(op.table)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        rows, shares = (step.inputs[name].flatten(0, 1) for name in ("table_rows", "table_weights"))
        added = functional.embedding_bag(
            rows, self.table, per_sample_weights=shares.to(self.table.dtype), mode="sum"
        )
        return x + added.view_as(x)


class MergeRows(nn.Module):
    def __init__(self, op: ops.MergeRows, weights: Weights) -> None:
        super().__init__()
        self.count, self.kind = op.count, op.kind

    def forward(self, step: Step, x: Tensor) -> Tensor:
        runs = torch.unflatten(x, 1, (-1, self.count))
        if self.kind == "mean":
            return runs.mean(2)
        return (runs.mT if self.kind == "interleave" else runs).flatten(2)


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
