"""The ops that carry a state, token by token and in float32. They update it in place."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln import tensor
from qiln.graph import ops
from qiln.graph.ops.recurrent import Recurrent
from qiln.targets.torch.blocks import ACTIVATIONS
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Weights


class Convolve(nn.Module):
    def __init__(self, op: ops.Convolve, weights: Weights) -> None:
        super().__init__()
        self.op, self.taps = op, _float32(op.weight, weights)
        self.bias = _float32(op.bias, weights) if op.bias else None

    def forward(self, step: Step, x: Tensor) -> Tensor:
        rows, tail = torch.cat([_read(step, self.op), x.float()], 1), self.op.state_shape[0]
        real = (step.positions >= 0).long()
        padding_before = real.argmax(1)[:, None]

        def at(index: Tensor) -> Tensor:
            """Counts the tail, then the real tokens."""
            index = torch.where(index < tail, index, index + padding_before)
            return rows.take_along_dim(index[..., None], 1)

        earlier = real.cumsum(1) - real
        y = torch.stack([at(earlier + tap) * self.taps[:, tap] for tap in range(tail + 1)]).sum(0)
        _write(step, self.op, at(real.sum(1, keepdim=True) + torch.arange(tail, device=x.device)))
        y = y if self.bias is None else y + self.bias
        return (y if self.op.kind is None else ACTIVATIONS[self.op.kind](y)).to(x.dtype)


class DeltaRule(nn.Module):
    def __init__(self, op: ops.DeltaRule, weights: Weights) -> None:
        super().__init__()
        self.op, self.a_log, self.dt_bias = (
            op,
            _float32(op.a_log, weights),
            _float32(op.dt_bias, weights),
        )

    def forward(self, step: Step, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
        op, heads, dtype = self.op, self.op.value_heads, q.dtype
        q, k = (_for_each_head(step, x, op.key_heads, heads) for x in (q, k))
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        v, beta = _for_each_head(step, v, heads, heads), b.float().sigmoid()[..., None, None]
        decay = _decay(step, functional.softplus(a.float() + self.dt_bias), self.a_log)
        state, outputs = _read(step, op), []
        for at in range(q.shape[1]):
            state = state * decay[:, at]
            state += k[:, at].mT * ((v[:, at] - k[:, at] @ state) * beta[:, at])
            outputs.append(q[:, at] @ state)
        _write(step, op, state)
        y: Tensor = torch.stack(outputs, 1).flatten(2) * op.key_dim**-0.5
        return y.to(dtype)


class Mamba2(nn.Module):
    def __init__(self, op: ops.Mamba2, weights: Weights) -> None:
        super().__init__()
        self.op, self.a_log, self.dt_bias = (
            op,
            _float32(op.a_log, weights),
            _float32(op.dt_bias, weights),
        )
        self.d = _float32(op.d, weights)

    def forward(self, step: Step, x: Tensor, b: Tensor, c: Tensor, dt: Tensor) -> Tensor:
        op, dtype = self.op, x.dtype
        size = functional.softplus(dt.float() + self.dt_bias)
        size = size if op.dt_bounds is None else size.clamp(*op.dt_bounds)
        x, decay = _for_each_head(step, x, op.heads, op.heads).mT, _decay(step, size, self.a_log)
        b, c = (_for_each_head(step, each, op.groups, op.heads) for each in (b, c))
        stepped, state, outputs = x * size[..., None, None], _read(step, op), []
        for at in range(x.shape[1]):
            state = state * decay[:, at] + stepped[:, at] * b[:, at]
            outputs.append(state @ c[:, at].mT)
        _write(step, op, state)
        return (torch.stack(outputs, 1) + x * self.d[:, None, None]).flatten(2).to(dtype)


def _float32(weight: tensor.Tensor, weights: Weights) -> Tensor:
    return weights.keep(weight.as_float32().copy(), torch.float32)


def _read(step: Step, op: Recurrent) -> Tensor:
    """A copy of each row's state: zero, if the row starts a sequence."""
    if step.states is None:
        return torch.zeros(len(step.positions), *op.state_shape, device=step.positions.device)
    state = step.states[op.state][step.row_slots()]
    state[(step.positions == 0).any(1)] = 0
    return state


def _write(step: Step, op: Recurrent, state: Tensor) -> None:
    if step.states is not None:
        step.states[op.state][step.row_slots()] = state


def _for_each_head(step: Step, x: Tensor, groups: int, heads: int) -> Tensor:
    """[rows, length, heads, 1, size]. Padding is zero, so it adds nothing to a state."""
    x = x.float().masked_fill((step.positions < 0)[..., None], 0)
    return torch.unflatten(x, -1, (groups, 1, -1)).repeat_interleave(heads // groups, 2)


def _decay(step: Step, step_size: Tensor, a_log: Tensor) -> Tensor:
    """[rows, length, heads, 1, 1]. It is 1 for padding."""
    decay = (-a_log.exp() * step_size).exp()
    return decay.masked_fill((step.positions < 0)[..., None], 1)[..., None, None]
