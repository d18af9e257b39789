"""Convolutions over a whole input."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln.graph import ops
from qiln.targets.torch.blocks import ACTIVATIONS
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Weights


class Convolutions(nn.Module):
    def __init__(self, op: ops.Convolutions, weights: Weights) -> None:
        super().__init__()
        self.op, self.layers = op, nn.ModuleList(_Layer(each, weights) for each in op.layers)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        op, (batch, rows, _) = self.op, x.shape
        present = step.positions[..., None] >= 0
        if op.steps > 1:
            from_end = torch.arange(op.steps, 0, -1, device=x.device)
            present = present & (from_end > step.inputs["row_padding"][..., None])
        present = present.reshape(batch, 1, -1, 1)
        x = x.reshape(batch, -1, op.channels, op.bins).transpose(1, 2).masked_fill(~present, 0)
        for spec, layer in zip(op.layers, self.layers, strict=True):
            present = present[:, :, spec.anchor :: spec.stride]
            x = layer(x, present)
        step.positions = (step.positions - op.skip).clamp(min=-1)
        return functional.pad(x.transpose(1, 2).flatten(2), (0, 0, op.skip, 0))[:, :rows]


class _Layer(nn.Module):
    def __init__(self, spec: ops.Convolution, weights: Weights) -> None:
        super().__init__()
        self.spec, self.weight = spec, weights.load(spec.weight)
        self.bias = weights.optional(spec.bias)
        self.gain, self.shift = weights.optional(spec.gain), weights.optional(spec.shift)

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        spec, (_, inputs, _, bin_taps) = self.spec, self.weight.shape
        x = functional.pad(x, (bin_taps // 2, bin_taps // 2, spec.before, spec.after))
        x = functional.conv2d(x, self.weight, self.bias, spec.stride, groups=x.shape[1] // inputs)

        def mean(values: Tensor) -> Tensor:
            if not spec.over_time:
                return values.mean(1, keepdim=True)
            share = present.float().mean((2, 3), keepdim=True).clamp(min=2.0**-20)
            return (values * present).mean((2, 3), keepdim=True) / share

        if self.gain is not None and self.shift is not None:
            centred = x.float() - mean(x.float())
            x = (centred * (mean(centred.square()) + spec.eps).rsqrt()).to(x.dtype)
            x = x * self.gain[:, None, None] + self.shift[:, None, None]
        return (x if spec.kind is None else ACTIVATIONS[spec.kind](x)).masked_fill(~present, 0)
