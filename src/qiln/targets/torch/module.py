"""A block graph as a `torch.nn.Module`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qiln.errors import RequestError
from qiln.graph import ops
from qiln.targets.torch import (
    attention,
    blocks,
    convolutions,
    cross,
    encoder,
    experts,
    latent,
    recurrent,
    relative,
    streams,
)
from qiln.targets.torch.step import Step
from qiln.targets.torch.weights import Weights

# A block has the name of its op.
BLOCKS: dict[str, Callable[[Any, Weights], nn.Module]] = {
    name: block
    for module in (
        blocks,
        attention,
        convolutions,
        cross,
        encoder,
        experts,
        latent,
        recurrent,
        relative,
        streams,
    )
    for name, block in vars(module).items()
    if getattr(block, "__module__", None) == module.__name__
}


class Output(dict[str, Any]):
    """`logits` and `past_key_values`, by key or by attribute."""

    def __init__(self, logits: Tensor, past_key_values: Sequence[Sequence[Tensor]] | None) -> None:
        super().__init__(logits=logits, past_key_values=past_key_values)
        self.logits, self.past_key_values = logits, past_key_values


class GraphModule(nn.Module):
    """Takes the ONNX graph's inputs, in any shape, and gives float32 [rows, 1, vocab] logits."""

    def __init__(
        self,
        graph: ops.BlockGraph,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        graph.require_ops(BLOCKS, "torch")
        self.info, self.declared = graph.info, graph.declared
        weights = Weights(torch.device(device), dtype)
        self.blocks = nn.ModuleList(BLOCKS[type(op).__name__](op, weights) for op in graph.ops)
        last_reader = {name: op.out for op in graph.ops for name in op.inputs}
        self._wiring = [
            (op.out, op.inputs, {name for name in op.inputs if last_reader[name] == op.out})
            for op in graph.ops
        ]

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        past_key_values: Sequence[Sequence[Tensor]] | None = None,
        batch_index: Tensor | None = None,
        lora_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_states: Sequence[Tensor] | None = None,
    ) -> Output:
        """Updates the caches in place. Without them, `attention_mask` may stand for positions."""
        cached = past_key_values is not None or past_states is not None
        given = len(past_key_values or ()), len(past_states or ())
        if (
            cached
            and self.declared.states
            and given != (len(self.declared.kv), len(self.declared.states))
        ):
            raise RequestError(
                f"{self.info.name} has recurrent layers, so it needs past_key_values and "
                "past_states together: a float32 [slots, *shape] for each of `declared.states`"
            )
        if position_ids is None:
            if cached:
                raise RequestError("past_key_values needs position_ids, with -1 for padding")
            mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            position_ids = mask.cumsum(1) * mask - 1
        elif attention_mask is not None:
            position_ids = position_ids.masked_fill(attention_mask == 0, -1)
        ctx_len = past_key_values[0][0].shape[2] if past_key_values else input_ids.shape[1]
        span = max(int(position_ids.max()) + 1, 1)
        if past_key_values and span > ctx_len:
            raise RequestError(f"position {span - 1} is beyond the cache's {ctx_len} rows")
        step = Step(
            input_ids,
            position_ids,
            past_key_values,
            slots=None if batch_index is None else batch_index.flatten(),
            adapters=None if lora_ids is None else lora_ids.flatten(),
            ctx_len=ctx_len,
            span=span,
            static=False,
            states=past_states,
        )
        caches = None if past_key_values is None else tuple(map(tuple, past_key_values))
        return Output(self.run(step), caches)

    @torch.no_grad()
    def run(self, step: Step) -> Tensor:
        values: dict[str, Tensor] = {}
        for block, (out, reads, finished) in zip(self.blocks, self._wiring, strict=True):
            values[out] = block.forward(step, *(values[name] for name in reads))
            for name in finished:
                del values[name]
        return values[self._wiring[-1][0]].float()
