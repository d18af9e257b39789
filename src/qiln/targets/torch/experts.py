"""A mixture of experts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln.graph import ops
from qiln.targets.torch.blocks import ACTIVATIONS
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Lora, Weights


class _Stack(nn.Module):
    """The same projection of every expert."""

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
        self.top_k, self.kind, self.renormalize = op.top_k, op.kind, op.renormalize
        self.gate = _Stack([expert.gate for expert in op.experts], weights)
        self.up = _Stack([expert.up for expert in op.experts], weights)
        self.down = _Stack([expert.down for expert in op.experts], weights)

    def forward(self, step: Step, x: Tensor, scores: Tensor) -> Tensor:
        shares, chosen = scores.float().softmax(-1).topk(self.top_k)
        if self.renormalize:
            shares = shares / shares.sum(-1, keepdim=True)
        mix = self._mix_all if step.static else self._mix_routed
        return mix(x, shares.to(x.dtype), chosen, step.adapters)

    def _mlp(self, x: Tensor, project: Callable[[_Stack, Tensor], Tensor]) -> Tensor:
        hidden = ACTIVATIONS[self.kind](project(self.gate, x)) * project(self.up, x)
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
        copies = x.expand(len(self.gate.weight), *x.shape)
        y = self._mlp(copies, lambda stack, values: stack.every(values, adapters))
        picked = y.permute(1, 2, 0, 3).take_along_dim(chosen[..., None], 2)
        return (picked * shares[..., None]).sum(2)
