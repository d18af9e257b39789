"""Two-way attention that knows positions by a vector for each distance."""

import torch
from torch import Tensor, nn

from qiln.graph import ops
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Projection, Weights


class RelativeAttention(nn.Module):
    def __init__(self, op: ops.RelativeAttention, weights: Weights) -> None:
        super().__init__()
        self.op, self.table = op, weights.load(op.table)
        self.rows = weights.keep(list(op.rows), torch.int64)
        self.keys = Projection(op.keys, weights) if op.keys else None
        self.queries = Projection(op.queries, weights) if op.queries else None
        self.content_bias = weights.optional(op.content_bias)
        self.position_bias = weights.optional(op.position_bias)

    def forward(self, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def by_head(x: Tensor, bias: Tensor | None = None) -> Tensor:
            x = x if bias is None else x + bias
            return torch.unflatten(x, -1, (self.op.heads, -1)).transpose(1, 2)

        positions, radius, keys = step.positions[:, None], len(self.rows) // 2, by_head(k).mT
        scores = (by_head(q, self.content_bias) @ keys).float()
        distance = positions[..., None] - positions[..., None, :]
        rows = self.rows[distance.clamp(-radius, radius) + radius].expand_as(scores)
        table = self.table.expand(1 if step.adapters is None else len(q), -1, -1)
        if self.keys is not None:
            vectors = by_head(self.keys(table, step.adapters))
            scores += (by_head(q, self.position_bias) @ vectors.mT).gather(3, rows)
        if self.queries is not None:
            scores += (by_head(self.queries(table, step.adapters)) @ keys).gather(2, rows)
        scores = (scores * self.op.scale).masked_fill(positions[..., None, :] < 0, -1e30)
        return (scores.softmax(-1).to(v.dtype) @ by_head(v)).transpose(1, 2).flatten(2)
