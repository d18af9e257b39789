"""Causal attention over a static KV cache, which it updates in place."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln.graph import ops
from qiln.targets.torch.blocks import soft_cap
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Weights


class Attention(nn.Module):
    """The heads that share a KV head are run as extra queries of it, so KV is never repeated."""

    def __init__(self, op: ops.Attention, weights: Weights) -> None:
        super().__init__()
        self.op, self.group = op, op.heads // op.kv_heads
        self.slopes = weights.keep(op.alibi.slopes, torch.float32) if op.alibi else None

    def forward(self, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        op, (rows, length, _) = self.op, q.shape
        keys, values = (
            self._remember(step, side, torch.unflatten(x, -1, (op.kv_heads, -1))).to(q.dtype)
            for side, x in enumerate((k, v))
        )
        queries = torch.unflatten(q, -1, (op.heads, -1)).transpose(1, 2)
        queries = queries.reshape(rows, op.kv_heads, self.group * length, op.head_dim)
        fused = op.soft_cap is None and op.alibi is None
        dtype = q.dtype if fused else torch.float32
        kind = ("bias", op.window, op.alibi, self.group, dtype)
        bias = step.shared(kind, lambda: self._bias(step, dtype))
        if fused:
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, bias, scale=op.scale
            )
        else:
            scores = soft_cap((queries @ keys.mT).float() * op.scale, op.soft_cap) + bias
            mixed = scores.softmax(-1).to(q.dtype) @ values
        mixed = torch.unflatten(mixed, 2, (self.group, length))
        return mixed.permute(0, 3, 1, 2, 4).flatten(2)

    def _remember(self, step: Step, side: int, new: Tensor) -> Tensor:
        """Takes [rows, length, kv_heads, head_dim]; gives [rows, kv_heads, span, head_dim]."""
        if step.caches is None:
            return new.transpose(1, 2)
        cache, rows = step.caches[self.op.layer][side], len(new)
        slots = step.slots
        if slots is None:
            slots = step.shared("rows", lambda: torch.arange(rows, device=new.device))
        cache[slots[:, None], :, step.positions] = new.to(cache.dtype)
        seen = cache[:, :, : step.span]
        return seen[:rows] if step.slots is None else seen[step.slots]

    def _bias(self, step: Step, dtype: torch.dtype) -> Tensor:
        """What is added to the scores: [rows, 1 or kv_heads, group * length, span]."""
        device = step.positions.device
        queries = step.positions[:, None, None, :, None]
        if step.caches is None:
            keys = step.positions[:, None, None, None, :]
        else:
            keys = torch.arange(step.span, device=device)
        visible = (keys >= 0) & (keys <= queries)
        if self.op.window is not None:
            visible &= keys > queries - self.op.window
        # Finite, so that a row of padding gives numbers and not NaN. Halved, so that sums fit.
        bias = torch.where(visible, self._alibi(keys, queries), torch.finfo(dtype).min / 2)
        return bias.to(dtype).expand(-1, -1, self.group, -1, -1).flatten(2, 3).contiguous()

    def _alibi(self, keys: Tensor, queries: Tensor) -> Tensor | float:
        alibi = self.op.alibi
        if alibi is None or self.slopes is None:
            return 0.0
        slopes = self.slopes.view(self.op.kv_heads, self.group, 1, 1)
        if alibi.bfloat16:
            return (slopes.bfloat16() * keys.bfloat16()).float() * alibi.gain
        return slopes * alibi.gain * (keys - queries)
