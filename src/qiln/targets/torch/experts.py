"""A mixture of experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln.graph import ops
from qiln.targets.torch.blocks import ACTIVATIONS
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Lora, Weights


class Stack(nn.Module):
    """The same projection of every expert, or of every head."""

    def __init__(self, projections: Sequence[ops.Projection], weights: Weights) -> None:
        super().__init__()
        self.weight = weights.stack([each.weight for each in projections])
        numbered = {str(index): each for index, each in enumerate(projections)}
        self.biases = nn.ParameterDict(
            {key: weights.load(each.bias) for key, each in numbered.items() if each.bias}
        )
        self.loras = nn.ModuleDict(
            {key: Lora(each.lora, weights) for key, each in numbered.items() if each.lora}
        )

    def one(self, expert: int, x: Tensor, adapters: Tensor | None) -> Tensor:
        """[tokens, 1, inputs] through one expert; `adapters` has one id per token."""
        key = str(expert)
        y = functional.linear(x, self.weight[expert], self.biases.get(key))
        if adapters is not None and key in self.loras:
            y += self.loras[key](x, adapters)
        return y

    def every(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """[experts, rows, length, inputs], each through its own expert."""
        y = torch.bmm(x.flatten(1, 2), self.weight.mT).view(*x.shape[:3], -1)
        for key, bias in self.biases.items():
            y[int(key)] += bias
        if adapters is not None:
            for key, lora in self.loras.items():
                y[int(key)] += lora(x[int(key)], adapters)
        return y


class Experts(nn.Module):
    def __init__(self, op: ops.Experts, weights: Weights) -> None:
        super().__init__()
        self.op = replace(op, experts=())
        self.selection_bias, self.expert_scales = (
            weights.keep(each.as_float32().copy(), torch.float32) if each else None
            for each in (op.selection_bias, op.expert_scales)
        )
        gates = [expert.gate for expert in op.experts if expert.gate]
        self.gate = Stack(gates, weights) if gates else None
        self.up = Stack([expert.up for expert in op.experts], weights)
        self.down = Stack([expert.down for expert in op.experts], weights)

    def forward(self, step: Step, x: Tensor, scores: Tensor) -> Tensor:
        shares, chosen = self._route(scores.float())
        mix = self._mix_all if step.static else self._mix_routed
        return mix(x, shares.to(x.dtype), chosen, step.adapters)

    def _route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        op = self.op
        merits = shares = scores.softmax(-1) if op.scoring == "softmax" else scores.sigmoid()
        if self.selection_bias is not None:
            merits = merits + self.selection_bias
        if op.top_groups < op.groups:
            grouped = torch.unflatten(merits, -1, (op.groups, -1))
            best = grouped.topk(op.group_best).values.sum(-1).topk(op.top_groups).indices
            barred = torch.full_like(grouped[..., 0], -torch.inf).scatter(-1, best, 0)
            merits = (grouped + barred[..., None]).flatten(-2)
        chosen = merits.topk(op.top_k).indices
        shares = shares.gather(-1, chosen)
        if op.renormalize:
            shares = shares / (shares.sum(-1, keepdim=True) + op.renormalize_eps)
        if self.expert_scales is not None:
            shares = shares * self.expert_scales[chosen]
        return shares if op.scale == 1 else shares * op.scale, chosen

    def _mlp(self, x: Tensor, project: Callable[[Stack, Tensor], Tensor]) -> Tensor:
        up, activate, clamp = project(self.up, x), ACTIVATIONS[self.op.kind], self.op.clamp
        if self.gate is None:
            hidden = activate(up)
        elif clamp is None:
            hidden = activate(project(self.gate, x)) * up
        else:
            gate = project(self.gate, x).clamp(max=clamp.limit)
            hidden = (
                gate * (gate * clamp.slope).sigmoid() * (up.clamp(-clamp.limit, clamp.limit) + 1)
            )
        return project(self.down, hidden)

    def _mix_routed(
        self, x: Tensor, shares: Tensor, chosen: Tensor, adapters: Tensor | None
    ) -> Tensor:
        """Each expert computes only the tokens that chose it."""
        mixed = torch.zeros_like(x)
        for expert in torch.unique(chosen).tolist():
            rows, columns, ranks = torch.where(chosen == expert)
            ids = None if adapters is None else adapters[rows]
            y = self._one(expert, x[rows, columns, None], ids)
            mixed[rows, columns] += y[:, 0] * shares[rows, columns, ranks, None]
        return mixed

    def _one(self, expert: int, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self._mlp(x, lambda stack, values: stack.one(expert, values, adapters))

    def _mix_all(
        self, x: Tensor, shares: Tensor, chosen: Tensor, adapters: Tensor | None
    ) -> Tensor:
        """Every expert computes every token, so that no shape depends on the routing."""
        copies = x.expand(len(self.up.weight), *x.shape)
        y = self._mlp(copies, lambda stack, values: stack.every(values, adapters))
        picked = y.permute(1, 2, 0, 3).take_along_dim(chosen[..., None], 2)
        return (picked * shares[..., None]).sum(2)
