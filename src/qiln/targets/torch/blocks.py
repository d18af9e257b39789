"""The block ops that work on each token alone. Values are [rows, length, width]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln.graph import ops
from qiln.models.spec import Activation
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Lora, Projection, Weights

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap


class Embed(nn.Module):
    def __init__(self, op: ops.Embed, weights: Weights) -> None:
        super().__init__()
        self.table, self.scale = weights.load(op.table), op.scale
        self.masked_token = op.masked_token
        self.lora = Lora(op.lora, weights) if op.lora else None

    def forward(self, step: Step) -> Tensor:
        tokens = step.tokens
        if self.masked_token is not None and "row_mask" in step.inputs:
            tokens = tokens.masked_fill(step.inputs["row_mask"] > 0, self.masked_token)
        x = functional.embedding(tokens, self.table)
        if self.lora is not None and step.adapters is not None:
            x += self.lora.look_up(tokens, step.adapters)
        return x if self.scale == 1 else x * self.scale


class TakeRows(nn.Module):
    def __init__(self, op: ops.TakeRows, weights: Weights) -> None:
        super().__init__()
        self.op, self.dtype = op, weights.dtype

    def forward(self, step: Step, x: Tensor | None = None) -> Tensor:
        if x is not None and "rows" not in step.inputs:
            return x
        size = self.op.size
        rows = step.inputs["rows"].narrow(-1, self.op.part * size, size).to(self.dtype)
        if x is None:
            return rows
        taken = step.inputs["row_mask"][..., None] > 0
        return torch.where(taken, x + rows if self.op.part else rows, x)


class JoinColumns(nn.Module):
    def __init__(self, op: ops.JoinColumns, weights: Weights) -> None:
        super().__init__()

    def forward(self, step: Step, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat((x, y), -1)


class SideOutput(nn.Module):
    def __init__(self, op: ops.SideOutput, weights: Weights) -> None:
        super().__init__()
        self.name = op.name

    def forward(self, step: Step, x: Tensor) -> Tensor:
        step.give(self.name, x)
        return x


class AddPositions(nn.Module):
    def __init__(self, op: ops.AddPositions, weights: Weights) -> None:
        super().__init__()
        self.table, self.offset, self.padding_id = weights.load(op.table), op.offset, op.padding_id

    def forward(self, step: Step, x: Tensor) -> Tensor:
        positions = step.positions.clamp(min=0)
        if self.padding_id is not None:
            counted = (step.tokens != self.padding_id) & (step.positions >= 0)
            positions = counted.cumsum(1) * counted - 1
        return x + functional.embedding(positions + self.offset, self.table)


class Norm(nn.Module):
    def __init__(self, op: ops.Norm, weights: Weights) -> None:
        super().__init__()
        self.kind, self.size, self.eps = op.kind, op.size, op.eps
        # 1 + weight has more digits than a 16-bit type holds, so such a norm works in float32.
        dtype = torch.float32 if op.weight_offset else weights.dtype
        self.weight = weights.keep(op.gain(), dtype)
        self.bias = weights.keep(op.bias.as_float32().copy(), dtype) if op.bias else None

    def forward(self, step: Step, x: Tensor) -> Tensor:
        runs = torch.unflatten(x, -1, (-1, self.size)).to(self.weight.dtype)
        if self.kind == "layer":
            y = functional.layer_norm(runs, [self.size], self.weight, self.bias, self.eps)
        else:
            y = functional.rms_norm(runs, [self.size], self.weight, self.eps)
            y = y if self.bias is None else y + self.bias
        return y.flatten(-2).to(x.dtype)


class Linear(nn.Module):
    def __init__(self, op: ops.Linear, weights: Weights) -> None:
        super().__init__()
        self.projection = Projection(op.projection, weights)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        y: Tensor = self.projection(x, step.adapters)
        return y


class Rope(nn.Module):
    """x * cos + (each column's partner) * sin, over a whole head; unrotated columns get 1 and 0."""

    def __init__(self, op: ops.Rope, weights: Weights) -> None:
        super().__init__()
        self.op = op
        pairs = len(op.rotation.frequencies)
        apart = 1 if op.interleaved else pairs // op.runs
        first = torch.arange(pairs) + torch.arange(pairs) // apart * apart
        second = first + apart
        partners = torch.arange(op.head_dim)
        partners[first], partners[second] = second, first
        # A column's frequency is signed, which gives the first of a pair its -sin.
        frequencies, gains = torch.zeros(2, op.head_dim), torch.ones(2, op.head_dim)
        for row, rotation in enumerate((op.rotation, op.long_rotation or op.rotation)):
            frequencies[row, second] = torch.tensor(rotation.frequencies)
            frequencies[row, first] = -frequencies[row, second]
            gains[row, : 2 * pairs] = rotation.scale
        self.partners = weights.keep(partners, torch.int64)
        self.frequencies = weights.keep(frequencies, torch.float32)
        self.gains = weights.keep(gains, torch.float32)
        axes = torch.zeros(op.head_dim, dtype=torch.int64)
        axes[first] = axes[second] = torch.tensor(op.axes or [0] * pairs)
        self.axes = weights.keep(axes, torch.int64)
        self._kind = repr((op.head_dim, op.interleaved, op.runs, op.rotations, op.axes, op.shift))

    def forward(self, step: Step, x: Tensor) -> Tensor:
        row = int(self.op.rotations.rotation_for(step.ctx_len) is not self.op.rotation)
        cos, sin = step.shared((self._kind, row), lambda: self._tables(step, row, x.dtype))
        heads = torch.unflatten(x, -1, (-1, self.op.head_dim))
        return torch.addcmul(heads * cos, heads.index_select(-1, self.partners), sin).flatten(-2)

    def _tables(self, step: Step, row: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        positions = step.inputs.get("rotary_positions", step.positions) + self.op.shift
        by_column = positions[..., None] if positions.ndim == 2 else positions[..., self.axes]
        angles = by_column[:, :, None] * self.frequencies[row]
        gains = self.gains[row]
        return (angles.cos() * gains).to(dtype), (angles.sin() * gains).to(dtype)


class Activate(nn.Module):
    def __init__(self, op: ops.Activate, weights: Weights) -> None:
        super().__init__()
        self.kind = op.kind

    def forward(self, step: Step, x: Tensor, factor: Tensor | None = None) -> Tensor:
        y = ACTIVATIONS[self.kind](x)
        return y if factor is None else y * factor


class AddResidual(nn.Module):
    def __init__(self, op: ops.AddResidual, weights: Weights) -> None:
        super().__init__()
        self.scale = op.scale

    def forward(self, step: Step, x: Tensor, branch: Tensor) -> Tensor:
        return torch.add(x, branch, alpha=self.scale)


class Adjust(nn.Module):
    def __init__(self, op: ops.Adjust, weights: Weights) -> None:
        super().__init__()
        self.op = op

    def forward(self, step: Step, x: Tensor) -> Tensor:
        x = x if self.op.scale == 1 else x * self.op.scale
        x = x if self.op.bounds is None else x.clamp(*self.op.bounds)
        return soft_cap(x, self.op.soft_cap)


class Multiply(nn.Module):
    def __init__(self, op: ops.Multiply, weights: Weights) -> None:
        super().__init__()

    def forward(self, step: Step, x: Tensor, factor: Tensor) -> Tensor:
        return x * factor


class Gate(nn.Module):
    def __init__(self, op: ops.Gate, weights: Weights) -> None:
        super().__init__()

    def forward(self, step: Step, x: Tensor, gate: Tensor) -> Tensor:
        runs = torch.unflatten(x, -1, (gate.shape[-1], -1))
        return (runs * gate.sigmoid()[..., None]).flatten(-2)


class Scale(nn.Module):
    def __init__(self, op: ops.Scale, weights: Weights) -> None:
        super().__init__()
        self.weight = weights.load(op.weight)
        self.bias = None if op.bias is None else weights.load(op.bias)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        return x * self.weight if self.bias is None else x * self.weight + self.bias


class ScaleByPosition(nn.Module):
    def __init__(self, op: ops.ScaleByPosition, weights: Weights) -> None:
        super().__init__()
        self.beta, self.period = op.beta, op.period

    def forward(self, step: Step, x: Tensor) -> Tensor:
        periods = step.positions.clamp(min=0) // self.period
        return x * (1 + self.beta * periods.float().log1p())[..., None].to(x.dtype)


class SelectRows(nn.Module):
    def __init__(self, op: ops.SelectRows, weights: Weights) -> None:
        super().__init__()

    def forward(self, step: Step, x: Tensor) -> Tensor:
        if x.shape[1] == 1:
            return x
        return x.take_along_dim(step.positions.argmax(1)[:, None, None], 1)
