"""Attention over a static KV cache, which it updates in place."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from qiln.graph import ops
from qiln.targets.torch.blocks import soft_cap
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Weights


def cached(step: Step, cache: Tensor, new: Tensor | None) -> Tensor:
    """Writes [rows, length, heads, width], and gives each row's [heads, span, width]."""
    if new is not None:
        cache[step.row_slots()[:, None], :, step.positions] = new.to(cache.dtype)
    seen = cache[:, :, : step.span]
    return seen[: len(step.tokens)] if step.slots is None else seen[step.slots]


class Attention(nn.Module):
    """The heads that share a KV head are run as extra queries of it, so KV is never repeated."""

    def __init__(self, op: ops.Attention, weights: Weights) -> None:
        super().__init__()
        self.op, self.group = op, op.heads // op.kv_heads
        self.slopes = weights.keep(op.alibi.slopes, torch.float32) if op.alibi else None
        self.sinks, self.relative = weights.optional(op.sinks), weights.optional(op.relative_bias)

    def forward(
        self,
        step: Step,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        op, (rows, length, _) = self.op, q.shape
        keys, values = (self._remember(step, side, x).to(q.dtype) for side, x in enumerate((k, v)))
        queries = torch.unflatten(q, -1, (op.heads, -1)).transpose(1, 2)
        queries = queries.reshape(rows, op.kv_heads, self.group * length, op.head_dim)
        fused = not (op.soft_cap or op.alibi or op.sinks or op.relative_bias)
        dtype = q.dtype if fused else torch.float32
        reach = op.window, op.causal, op.two_way_spans, op.within_segments
        kind = ("bias", *reach, op.alibi, op.relative_bias)
        bias = step.shared((*kind, self.group, dtype), lambda: self._bias(step, dtype))
        if chosen is not None and op.group is not None:
            hidden = _unchosen(step, chosen, op.group).repeat(1, self.group, 1)
            bias = torch.where(hidden[:, None], torch.finfo(dtype).min / 2, bias)
        if fused:
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, bias, scale=op.scale
            )
        else:
            scores = soft_cap((queries @ keys.mT).float() * op.scale, op.soft_cap) + bias
            mixed = self._softmax(scores).to(q.dtype) @ values
        mixed = torch.unflatten(mixed, 2, (self.group, length))
        return mixed.permute(0, 3, 1, 2, 4).flatten(2)

    def _softmax(self, scores: Tensor) -> Tensor:
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float().view(self.op.kv_heads, self.group, 1)
        sinks = sinks.repeat_interleave(scores.shape[2] // self.group, 1)
        return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks)).exp()

    def _remember(self, step: Step, side: int, new: Tensor | None) -> Tensor:
        """Gives [rows, kv_heads, span, head_dim]. Without `new`, an earlier layer has written."""
        op = self.op
        heads = None if new is None else torch.unflatten(new, -1, (op.kv_heads, -1))
        if step.caches is None or not op.causal:
            if op.causal:
                heads = step.shared(("kv", op.layer, side), lambda: heads)
            assert heads is not None
            return heads.transpose(1, 2)
        return cached(step, step.caches[op.layer][side], heads)

    def _bias(self, step: Step, dtype: torch.dtype) -> Tensor:
        """What is added to the scores: [rows, 1 or kv_heads, group * length, span]."""
        device = step.positions.device
        queries = step.positions[:, None, None, :, None]
        if step.caches is None or not self.op.causal:
            keys = step.positions[:, None, None, None, :]
        else:
            keys = torch.arange(step.span, device=device)
        last = queries
        if not self.op.causal:
            last = queries + (self.op.window or 2**31) - 1
        elif self.op.two_way_spans and "visible_until" in step.inputs:
            last = step.inputs["visible_until"][:, None, None, :, None]
        visible = (keys >= 0) & (keys <= last)
        if self.op.window is not None:
            visible &= queries - keys < self.op.window
        if self.op.within_segments:
            ids = step.inputs["segment_ids"]
            visible &= ids[:, None, None, :, None] == ids[:, None, None, None, :]
        # Finite, so that a row of padding gives numbers and not NaN. Halved, so that sums fit.
        bias = torch.where(
            visible,
            self._alibi(keys, queries) + self._relative(keys - queries),
            torch.finfo(dtype).min / 2,
        )
        return bias.to(dtype).expand(-1, -1, self.group, -1, -1).flatten(2, 3).contiguous()

    def _relative(self, distance: Tensor) -> Tensor | float:
        if self.relative is None:
            return 0.0
        radius = self.relative.shape[1] // 2
        by_head = self.relative.float()[:, distance[:, 0, 0].clamp(-radius, radius) + radius]
        return torch.unflatten(by_head.transpose(0, 1), 1, (self.op.kv_heads, self.group))

    def _alibi(self, keys: Tensor, queries: Tensor) -> Tensor | float:
        alibi = self.op.alibi
        if alibi is None or self.slopes is None:
            return 0.0
        slopes = self.slopes.view(self.op.kv_heads, self.group, 1, 1)
        if alibi.bfloat16:
            return (slopes.bfloat16() * keys.bfloat16()).float() * alibi.gain
        return slopes * alibi.gain * (keys - queries)


class ChooseGroups(nn.Module):
    """Gives integers, which a 16-bit type could not hold."""

    def __init__(self, op: ops.ChooseGroups, weights: Weights) -> None:
        super().__init__()
        self.op = op

    def forward(self, step: Step, q: Tensor, k: Tensor) -> Tensor:
        op, places = self.op, _key_positions(step)
        if step.caches is not None:
            halves = zip(step.caches[op.layer], k[:, :, None].chunk(2, -1), strict=True)
            k = torch.cat([cached(step, cache, half)[:, 0] for cache, half in halves], -1)
        products = torch.unflatten(q, -1, (-1, k.shape[-1])).float() @ k[:, None].float().mT
        is_last = (places >= 0) & (places % op.group == op.group - 1)
        complete = is_last & (places <= step.positions[..., None])
        scores = torch.where(complete, products.relu().sum(2), -1)
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., : op.count]
        chosen = torch.where(complete, places // op.group, -1).gather(-1, best)
        return functional.pad(chosen, (0, op.count - chosen.shape[-1]), value=-1)


def _key_positions(step: Step) -> Tensor:
    """[rows or 1, 1, span]."""
    if step.caches is None:
        return step.positions[:, None]
    return torch.arange(step.span, device=step.positions.device)[None, None]


def _unchosen(step: Step, chosen: Tensor, group: int) -> Tensor:
    """[rows, length, span]."""
    owners = _key_positions(step).clamp(min=0) // group
    complete = owners < (step.positions[..., None] + 1) // group
    marks = chosen.new_zeros(*chosen.shape[:2], owners.shape[-1] + 1).scatter_(-1, chosen + 1, 1)
    return complete & (marks.gather(-1, owners.expand_as(complete) + 1) == 0)
