"""The block ops of encoder-decoders."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln.graph import ops
from qiln.graph.interface import cross_names
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Weights


class GiveKv(nn.Module):
    def __init__(self, op: ops.GiveKv, weights: Weights) -> None:
        super().__init__()

    def forward(self, step: Step, k: Tensor, v: Tensor) -> Tensor:
        step.give("memory", k)
        step.give("memory", v)
        return k


class CrossAttention(nn.Module):
    def __init__(self, op: ops.CrossAttention, weights: Weights) -> None:
        super().__init__()
        self.op = op

    def forward(self, step: Step, q: Tensor) -> Tensor:
        op, slots = self.op, slice(len(q)) if step.slots is None else step.slots
        names = cross_names(op.layer, "plain" if step.caches else "cacheless")
        keys, values = (step.inputs[name][slots].to(q.dtype) for name in names)
        queries = torch.unflatten(q, -1, (op.heads, -1)).transpose(1, 2)
        hidden = torch.arange(keys.shape[2], device=q.device) >= step.inputs["source_length"]
        scores = (queries @ keys.mT).float() * op.scale
        shares = scores.masked_fill(hidden[:, None, None], torch.finfo(scores.dtype).min).softmax(
            -1
        )
        if op.aligned:
            rows = shares[:, list(op.aligned)].transpose(1, 2).flatten(2)
            step.give("alignment", rows.take_along_dim(step.positions.argmax(1)[:, None, None], 1))
        return (shares.to(q.dtype) @ values).transpose(1, 2).flatten(2)


class Unfold(nn.Module):
    def __init__(self, op: ops.Unfold, weights: Weights) -> None:
        super().__init__()
        self.before, self.after = op.before, op.after

    def forward(self, step: Step, x: Tensor) -> Tensor:
        width, flat = x.shape[2], x.masked_fill(step.positions[..., None] < 0, 0).flatten(1)
        padded = functional.pad(flat, (self.before, self.after))
        return padded.unfold(1, self.before + width + self.after, width).contiguous()
