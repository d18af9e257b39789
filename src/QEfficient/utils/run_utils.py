"""`ApiRunner`: the same greedy tokens from each stage, for comparing the stages."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from QEfficient._active_adapter import active_lora_id
from QEfficient._errors import optional_library
from QEfficient._loaded import load_package
from QEfficient._target import PathLike
from QEfficient.generation._exec_info import Ids
from QEfficient.generation._prompts import Prompts
from QEfficient.utils.generate_inputs import InputHandler
from qiln import Sampling
from qiln.errors import OptionError

Inputs = dict[str, Any]


class ApiRunner:
    """Every stage gives `gen_len` tokens a prompt; a stop token does not end them."""

    def __init__(
        self,
        batch_size: int,
        tokenizer: Any,
        config: Any,
        prompt: Prompts,
        prompt_len: int,
        ctx_len: int,
        full_batch_size: int | None = None,
        dtype: Any = None,
    ) -> None:
        if ctx_len <= prompt_len:
            raise OptionError(f"ctx_len={ctx_len} must be above prompt_len={prompt_len}")
        self.input_handler = InputHandler(
            batch_size, tokenizer, config, prompt, prompt_len, ctx_len, full_batch_size, dtype
        )
        self.gen_len = ctx_len - prompt_len

    def run_hf_model_on_pytorch(self, model_hf: Any) -> Ids:
        """The first prompt's tokens."""
        return self._greedy(model_hf, self.input_handler.prompt_ids[0])

    def run_hf_model_on_pytorch_CB(self, model_hf: Any) -> list[Ids]:
        return [self._greedy(model_hf, ids)[None] for ids in self.input_handler.prompt_ids]

    def run_kv_model_on_pytorch(self, model: Any) -> Ids:
        handler = self.input_handler
        return self._drive(
            handler.prepare_pytorch_inputs(),
            lambda inputs: handler.update_pytorch_inputs(inputs, model(**inputs)),
        )

    def run_kv_model_on_ort(self, model_path: PathLike, is_tlm: bool = False) -> Ids:
        """A target's export is like any other, so `is_tlm` changes nothing."""
        handler = self.input_handler
        onnxruntime = optional_library("onnxruntime", "onnxruntime")
        session = onnxruntime.InferenceSession(str(model_path), providers=["CPUExecutionProvider"])
        input_names = [tensor.name for tensor in session.get_inputs()]
        output_names = [tensor.name for tensor in session.get_outputs()]
        lora_id = active_lora_id(Path(model_path).parent)

        def step(inputs: Inputs) -> Inputs:
            lora_ids = np.full((len(inputs["input_ids"]), 1), lora_id, np.int64)
            offered = {"lora_ids": lora_ids, **inputs}
            feeds = {name: offered[name] for name in input_names if name in offered}
            outputs = dict(zip(output_names, session.run(output_names, feeds), strict=True))
            return handler.update_ort_inputs(inputs, outputs)

        return self._drive(handler.prepare_ort_inputs(), step)

    def run_kv_model_on_cloud_ai_100(
        self, qpc_path: PathLike, device_group: Sequence[int] | None = None
    ) -> Ids:
        loaded, handler = load_package(qpc_path, device_group), self.input_handler
        try:
            needed = max(map(len, handler.prompt_ids)) + self.gen_len
            if needed > loaded.ctx_len:
                raise OptionError(f"the package's ctx_len is {loaded.ctx_len}; this needs {needed}")
            sampling = Sampling(max_tokens=self.gen_len, ignore_eos=True)
            adapter = loaded.adapter_name(active_lora_id(loaded.path))
            results = loaded.llm(handler.tokenizer).generate(handler.prompt_ids, sampling, adapter)
        finally:
            loaded.close()
        return np.array([result.token_ids for result in results], np.int64)

    def _greedy(self, model_hf: Any, prompt_ids: list[int]) -> Ids:
        torch, ids = optional_library("torch"), list(prompt_ids)
        with torch.no_grad():
            for _ in range(self.gen_len):
                row = torch.tensor([ids])
                output = model_hf(input_ids=row, attention_mask=torch.ones_like(row))
                ids.append(int(output.logits[0, -1].argmax()))
        return np.array(ids[len(prompt_ids) :], np.int64)

    def _drive(self, inputs: Inputs, step: Callable[[Inputs], Inputs]) -> Ids:
        columns = []
        for _ in range(self.gen_len):
            inputs = step(inputs)
            columns.append(np.asarray(inputs["input_ids"]))
        return np.concatenate(columns, axis=1)[: len(self.input_handler.prompt_ids)]
