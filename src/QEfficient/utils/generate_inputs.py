"""`InputHandler`: the inputs that drive a graph by hand, in PyTorch or ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from QEfficient._errors import NotOfferedError, optional_library
from QEfficient._padding import padding_check_and_fix
from QEfficient.generation._exec_info import padded
from QEfficient.generation._prompts import Prompts, list_prompts
from QEfficient.utils._utils import get_padding_shape_from_config, model_spec
from qiln.errors import RequestError
from qiln.graph.interface import cache_names
from qiln.targets.fixed.signature import PADDING, RETAINED, Array
from qiln.tokenizer.tokenizer import wrap_tokenizer


class _Inputs(dict[str, Any]):
    """Its keys are attributes too, as in what a tokenizer returns."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class InputHandler:
    """With `full_batch_size`, prompt n has cache slot n."""

    def __init__(
        self,
        batch_size: int,
        tokenizer: Any,
        config: Any,
        prompt: Prompts,
        prompt_len: int,
        ctx_len: int,
        full_batch_size: int | None,
        dtype: Any = None,
    ) -> None:
        """`dtype` is that of the torch caches, which are float32 without it."""
        self.dtype = dtype
        padding_check_and_fix(tokenizer)
        self.tokenizer, self.prompt = tokenizer, prompt
        self.prompt_len, self.ctx_len, self.full_batch_size = prompt_len, ctx_len, full_batch_size
        self._rows = full_batch_size or batch_size
        spec = model_spec(config)
        self.n_layer = len(spec.layers)
        self.padding_shape = get_padding_shape_from_config(config, self._rows, ctx_len)
        self._recurrent = any(layer.recurrent for layer in spec.layers)
        attentions = (layer.attention for layer in spec.layers if layer.attention)
        self._cache_shapes = {
            name: (self._rows, each.kv_heads, ctx_len, width)
            for index, each in enumerate(each for each in attentions if each.kv_from is None)
            for name, width in zip(
                cache_names(index),
                (each.head_dim, each.latent.rotary if each.latent else each.head_dim),
                strict=True,
            )
        }
        self._encoder = encoder = wrap_tokenizer(tokenizer)
        size = spec.vocab_size  # a pad token that was added later lies beyond it
        candidates = (encoder.pad_id, encoder.eos_id, 0)
        self.pad_id = next(n for n in candidates if n is not None and n < size)
        self._encode()  # so that a prompt which does not fit is refused now

    @property
    def prompt_ids(self) -> list[list[int]]:
        return self._encode()

    def _encode(self) -> list[list[int]]:
        rows = [self._encoder.encode(text) for text in list_prompts(self.prompt)]
        if not 1 <= len(rows) <= self._rows:
            raise RequestError(f"give 1 to {self._rows} prompts, not {len(rows)}")
        for ids in rows:
            if not 1 <= len(ids) <= self.prompt_len:
                raise RequestError(
                    f"a prompt has {len(ids)} tokens, but prompt_len is {self.prompt_len}"
                )
        return rows

    def prepare_pytorch_inputs(self) -> dict[str, Any]:
        torch = optional_library("torch")
        width = max(map(len, self.prompt_ids)) if self.full_batch_size else self.prompt_len
        inputs = {name: torch.from_numpy(array) for name, array in self._prefill(width).items()}
        caches = [torch.as_tensor(x, dtype=self.dtype) for x in self._empty_caches().values()]
        return _Inputs(inputs, past_key_values=tuple(zip(caches[::2], caches[1::2], strict=True)))

    def prepare_ort_inputs(self) -> dict[str, Array]:
        return _Inputs(self._prefill(self.prompt_len), **self._empty_caches())

    def update_pytorch_inputs(
        self, inputs: Mapping[str, Any], pt_outputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        torch = optional_library("torch")
        logits = pt_outputs["logits"].detach().float().numpy()
        step = self._next_step(np.asarray(inputs["position_ids"]), logits)
        caches = tuple((key, value) for key, value in pt_outputs["past_key_values"])
        tensors = {name: torch.from_numpy(array) for name, array in step.items()}
        return _Inputs(inputs, **tensors, past_key_values=caches)

    def update_ort_inputs(
        self, inputs: Mapping[str, Array], ort_outputs: Mapping[str, Any]
    ) -> dict[str, Array]:
        if "past_key_values" not in ort_outputs:
            ort_outputs = self.update_ort_outputs(ort_outputs)
        caches = dict(zip(self._cache_shapes, ort_outputs["past_key_values"], strict=True))
        step = self._next_step(inputs["position_ids"], ort_outputs["logits"])
        return {**inputs, **step, **caches}

    def update_ort_outputs(self, ort_outputs: Mapping[str, Array]) -> dict[str, Any]:
        names = [name + RETAINED for name in self._cache_shapes]
        caches = [ort_outputs[name] for name in names if name in ort_outputs]
        return {"past_key_values": caches, "logits": ort_outputs["logits"]}

    def _empty_caches(self) -> dict[str, Array]:
        if self._recurrent:
            raise NotOfferedError(
                "InputHandler makes no inputs for recurrent layers; compile the model, and run "
                "the package"
            )
        return {name: np.zeros(shape, np.float32) for name, shape in self._cache_shapes.items()}

    def _prefill(self, width: int) -> dict[str, Array]:
        idle: list[Sequence[int]] = [[]] * (self._rows - len(self.prompt_ids))
        rows = [*self.prompt_ids, *([] if self.full_batch_size else idle)]
        return self._with_slots(
            padded(rows, width, self.pad_id),
            padded([range(len(ids)) for ids in rows], width, PADDING),
        )

    def _next_step(self, positions: Array, logits: Array) -> dict[str, Array]:
        last = positions.max(1)
        live = np.flatnonzero(last != PADDING)
        tokens = np.full((self._rows, 1), self.pad_id, np.int64)
        places = np.full((self._rows, 1), PADDING, np.int64)
        tokens[live, 0], places[live, 0] = logits[live, -1].argmax(-1), last[live] + 1
        return self._with_slots(tokens, places)

    def _with_slots(self, tokens: Array, positions: Array) -> dict[str, Array]:
        inputs = {"input_ids": tokens, "position_ids": positions}
        if self.full_batch_size:
            inputs["batch_index"] = np.arange(len(tokens), dtype=np.int64).reshape(-1, 1)
        return inputs
