"""Latent attention over a static cache, and the products for each head around it."""

import torch
from torch import Tensor, nn

from qiln.graph import ops
from qiln.targets.torch.attention import cached
from qiln.targets.torch.experts import Stack
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Weights


class LinearByHead(nn.Module):
    def __init__(self, op: ops.LinearByHead, weights: Weights) -> None:
        super().__init__()
        self.heads, self.stack = len(op.projections), Stack(op.projections, weights)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        heads = torch.unflatten(x, -1, (self.heads, -1)).permute(2, 0, 1, 3)
        return self.stack.every(heads, step.adapters).permute(1, 2, 0, 3).flatten(2)


class LatentAttention(nn.Module):
    def __init__(self, op: ops.LatentAttention, weights: Weights) -> None:
        super().__init__()
        self.op = op

    def forward(
        self, step: Step, q: Tensor, q_rotary: Tensor, latent: Tensor, k_rotary: Tensor
    ) -> Tensor:
        op, (rows, length, _) = self.op, q.shape
        if step.caches is not None:
            latent, k_rotary = (
                cached(step, cache, new[:, :, None])[:, 0].to(q.dtype)
                for cache, new in zip(step.caches[op.layer], (latent, k_rotary), strict=True)
            )
        hidden = step.shared("hidden latent rows", lambda: _hidden(step))
        queries, turned = (x.reshape(rows, length * op.heads, -1) * op.scale for x in (q, q_rotary))
        scores = (queries @ latent.mT).float() + turned @ k_rotary.mT
        # Finite, so that a row of padding gives numbers and not NaN.
        scores = scores.view(rows, length, op.heads, -1).masked_fill(hidden, -1e30)
        return (scores.softmax(-1).flatten(1, 2).to(q.dtype) @ latent).view(rows, length, -1)


def _hidden(step: Step) -> Tensor:
    """[rows, length, 1, span]."""
    keys = step.positions[:, None, None, :]
    if step.caches is not None:
        keys = torch.arange(step.span, device=keys.device)
    return (keys < 0) | (keys > step.positions[:, :, None, None])
