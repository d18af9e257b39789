"""The ops of several residual streams, and of tables of n-grams."""

import torch
from torch import Tensor, nn

from qiln.graph import ops
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Weights


class Repeat(nn.Module):
    def __init__(self, op: ops.Repeat, weights: Weights) -> None:
        super().__init__()
        self.count = op.count

    def forward(self, step: Step, x: Tensor) -> Tensor:
        return x.repeat(1, 1, self.count)


class MeanOfStreams(nn.Module):
    def __init__(self, op: ops.MeanOfStreams, weights: Weights) -> None:
        super().__init__()
        self.count = op.count

    def forward(self, step: Step, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (self.count, -1)).mean(2)


class Agreement(nn.Module):
    def __init__(self, op: ops.Agreement, weights: Weights) -> None:
        super().__init__()
        self.count = op.count

    def forward(self, step: Step, q: Tensor, k: Tensor) -> Tensor:
        products = torch.unflatten(q.float() * k, -1, (self.count, -1))
        sums: Tensor = products.sum(-1) / products.shape[-1] ** 0.5
        return (sums.abs().clamp_min(1e-6).sqrt() * sums.sign()).to(q.dtype)


class TokenNumber(nn.Module):
    def __init__(self, op: ops.TokenNumber, weights: Weights) -> None:
        super().__init__()

    def forward(self, step: Step) -> Tensor:
        return step.tokens[..., None].float() + 1  # a 16-bit type would round it


class EmbedNgrams(nn.Module):
    def __init__(self, op: ops.EmbedNgrams, weights: Weights) -> None:
        super().__init__()
        self.op = op
        self.table = nn.Buffer(torch.cat([weights.load(each.table) for each in op.shards]))
        self.sizes = weights.keep(op.sizes, torch.int64)
        self.offsets = weights.keep(op.offsets, torch.int64)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        op, hashes = self.op, []
        tokens = (x.long() - 1).masked_fill(x < 1, op.separator)
        hashed, ended = tokens[..., 0] * op.multipliers[0], torch.zeros_like(x[..., 0]).bool()
        for back, multiplier in enumerate(op.multipliers[1:], start=1):
            ended = ended | (tokens[..., back] == op.separator)
            hashed = hashed ^ tokens[..., back].masked_fill(ended, op.separator) * multiplier
            hashes += [hashed] * op.heads_each
        return self.table[torch.stack(hashes, -1) % self.sizes + self.offsets].flatten(2)
