"""Greedy generation on a compiled package."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from time import perf_counter
from typing import Any

import numpy as np

from QEfficient._errors import AdapterMappingError
from QEfficient._package import get_compilation_dims
from QEfficient._target import PathLike
from QEfficient.generation._bertstyle import latency_stats_bertstyle
from QEfficient.generation._exec_info import (
    CloudAI100ExecInfo,
    Ids,
    PerfMetrics,
    ids_with_stop,
    measure,
    padded,
    print_latency_stats_kv,
    rate,
)
from QEfficient.generation._io_files import write_io_files
from QEfficient.generation._prompts import (
    Prompts,
    fix_prompts,
    get_input_prompts,
    list_prompts,
    read_prompts_txt_file,
)
from QEfficient.generation._stepping import Stepper, Tensors
from QEfficient.generation.cloud_infer import QAICInferenceSession, session_for
from QEfficient.utils._utils import padding_check_and_fix
from qiln import LLM, Generation, Result, Sampling
from qiln.engine.generation import cancelling
from qiln.errors import OptionError, RequestError
from qiln.inputs import whole_number
from qiln.targets.fixed.signature import is_state

__all__ = [
    "CloudAI100ExecInfo",
    "PerfMetrics",
    "TextGeneration",
    "cloud_ai_100_exec_kv",
    "fix_prompts",
    "get_compilation_dims",
    "get_input_prompts",
    "latency_stats_bertstyle",
    "print_latency_stats_kv",
    "read_prompts_txt_file",
    "write_io_files",
]


def cloud_ai_100_exec_kv(
    tokenizer: Any,
    qpc_path: PathLike,
    prompt: Prompts | None = None,
    prompts_txt_file_path: PathLike | None = None,
    device_id: Sequence[int] | None = None,
    generation_len: int | None = None,
    enable_debug_logs: bool = False,
    stream: bool = True,
    write_io_dir: PathLike | None = None,
    automation: bool = False,
    full_batch_size: int | None = None,
    *,
    prompt_to_lora_id_mapping: Sequence[int] | None = None,
    is_tlm: bool = False,
    session: QAICInferenceSession | None = None,
) -> CloudAI100ExecInfo:
    """One completion per prompt, in order. `session` saves loading the package again."""
    prompts = get_input_prompts(prompt, prompts_txt_file_path)
    generator = TextGeneration(
        tokenizer,
        qpc_path,
        full_batch_size=full_batch_size,
        generation_len=generation_len,
        device_id=device_id,
        enable_debug_logs=enable_debug_logs,
        write_io_dir=write_io_dir,
        is_tlm=is_tlm,
        session=session,
    )
    exec_info = generator.generate(prompts, generation_len, stream, prompt_to_lora_id_mapping)
    print_latency_stats_kv(prompts, exec_info, automation)
    return exec_info


def checked_length(generation_len: Any) -> int | None:
    if generation_len is None or generation_len is False:
        return None
    return whole_number("generation_len", generation_len, RequestError, 1)


class TextGeneration:
    def __init__(
        self,
        tokenizer: Any,
        qpc_path: PathLike,
        prompt: Prompts | None = None,
        full_batch_size: int | None = None,
        ctx_len: int | None = None,
        generation_len: int | None = None,
        device_id: Sequence[int] | None = None,
        enable_debug_logs: bool = False,
        stream: bool = True,
        write_io_dir: PathLike | None = None,
        *,
        is_tlm: bool = False,
        session: QAICInferenceSession | None = None,
    ) -> None:
        self.tokenizer, self.qpc_path, self.prompt = tokenizer, qpc_path, prompt
        self.generation_len, self.device_id = checked_length(generation_len), device_id
        self.enable_debug_logs, self.stream = enable_debug_logs, stream
        self.write_io_dir, self.is_tlm = write_io_dir, is_tlm
        self.session = session_for(qpc_path, device_id, enable_debug_logs, session)
        self._loaded = loaded = self.session.loaded
        signature = loaded.program.signature
        if not signature.states:
            raise OptionError("this package has no KV cache; run it with latency_stats_bertstyle")
        self.batch_size, self.prefill_seq_len = signature.dims("input_ids")
        self.vocab_size = signature.dims("logits")[-1]
        self.ctx_len, self.full_batch_size = loaded.ctx_len, loaded.full_batch_size
        for name, given in (("ctx_len", ctx_len), ("full_batch_size", full_batch_size)):
            if given is not None and given != getattr(self, name):
                raise OptionError(
                    f"{name}={given}, but the package was compiled with {getattr(self, name)}; "
                    "leave it out, or compile again"
                )
        if bool(is_tlm) != bool(loaded.speculative_tokens):
            raise OptionError(
                f"is_tlm={is_tlm}, but the package was compiled with num_speculative_tokens="
                f"{loaded.speculative_tokens or None}; pass is_tlm={not is_tlm}, or compile again"
            )
        self.session.skip_buffers(filter(is_state, self.session.binding_index_map))
        self.set_tokenizer_params()
        self.generated_ids: list[Ids] | Ids | None = None

    def set_tokenizer_params(self) -> None:
        """Takes up the tokenizer again, after the caller has changed it."""
        padding_check_and_fix(self.tokenizer)
        self._loaded.llm(self.tokenizer)
        self._pad_id, self._stop_ids = self._loaded.pad_id, self._loaded.stop_ids
        self._stepper = Stepper(self._loaded, self._pad_id, self._stop_ids)

    def cloud_ai_100_exec_kv_helper(
        self, prompt: Prompts, generation_len: int | None = None
    ) -> CloudAI100ExecInfo:
        return self.generate(prompt, generation_len, self.stream)

    def generate(
        self,
        prompt: Prompts,
        generation_len: int | None = None,
        stream: bool = True,
        prompt_to_lora_id_mapping: Sequence[int] | None = None,
    ) -> CloudAI100ExecInfo:
        start = perf_counter()
        prompts, sampling = self._prompts(prompt), self._sampling(generation_len)
        lora_ids = self._lora_ids(prompt_to_lora_id_mapping, len(prompts))
        adapters = [self._loaded.adapter_name(lora_id) for lora_id in lora_ids]
        if self.write_io_dir is not None and prompts:
            self._dump_first_runs(self.write_io_dir, prompts, lora_ids)
        if stream:
            with cancelling() as runs:
                runs.extend(self._llm.submit_all(prompts, sampling, adapters, stream=True))
                results = list(map(_print_as_it_goes, prompts, runs))
        else:
            results = self._llm.generate(prompts, sampling, adapters)
        texts: list[Any] = [result.text for result in results]
        ids = self.generated_ids = padded(
            list(map(ids_with_stop, results)), self.ctx_len, self._pad_id
        )
        if self.full_batch_size is None:
            batches = [slice(n, n + self.batch_size) for n in range(0, len(ids), self.batch_size)]
            texts, self.generated_ids = [texts[b] for b in batches], [ids[b] for b in batches]
        figures = measure(results, perf_counter() - start)
        return CloudAI100ExecInfo(self.batch_size, texts, self.generated_ids, *figures)

    def generate_stream_tokens(
        self, prompt: Prompts, generation_len: int | None = None
    ) -> Iterator[list[str]]:
        """Yields, step by step, each prompt's new text; "" for one that has finished."""
        prompts, sampling = self._prompts(prompt), self._sampling(generation_len)
        with cancelling() as runs:
            runs.extend(self._llm.submit_all(prompts, sampling, stream=True))
            for pieces in zip_longest(*runs):
                yield [piece.text if piece else "" for piece in pieces]

    def run_prefill(
        self,
        prompt: Prompts,
        generation_len: int | None,
        prefill_logit_bs: int = 1,
        decode_batch_id: Any = None,
    ) -> tuple[Tensors, Ids, int]:
        """Returns the outputs, each prompt's next position, and the most tokens that can follow."""
        if prefill_logit_bs not in (1, self.batch_size):
            raise RequestError(f"prefill_logit_bs must be the package's {self.batch_size}")
        limit = self._sampling(generation_len).max_tokens or self.ctx_len
        prompts = [self._llm.check(text) for text in self._prompts(prompt)]
        slot = 0 if decode_batch_id is None else int(np.asarray(decode_batch_id).item())
        outputs = self._stepper.prefill(prompts, slot, [0] * len(prompts))
        self.generated_ids = self._stepper.generated_ids
        positions = np.array([[len(ids)] for ids in prompts], np.int64)
        return outputs, positions, min(limit, self.ctx_len - int(positions.min()))

    def prepare_decode_inputs(self) -> Tensors:
        return self._stepper.decode_inputs()

    def run_decode(self, decode_inputs: Tensors, generation_len: int | None) -> int:
        """Fills `generated_ids`, whose first token came from prefill. Returns the steps taken."""
        limit = self._sampling(generation_len).max_tokens or self.ctx_len
        self.generated_ids = self._stepper.generated_ids
        return self._stepper.decode(decode_inputs, limit)

    def calculate_latency(
        self,
        total_decoded_tokens: int,
        loop_start: float,
        start: float,
        end: float,
        decode_pause_time: float = 0,
    ) -> PerfMetrics:
        """`decode_pause_time` is what the decode loop spent on prefill."""
        return PerfMetrics(
            loop_start - start + decode_pause_time,
            rate(total_decoded_tokens, end - loop_start - decode_pause_time),
            rate(total_decoded_tokens, end - start),
            end - start,
        )

    @property
    def _llm(self) -> LLM:
        """Asked for each time, as another user of the session may have had another tokenizer."""
        return self._loaded.llm(self.tokenizer)

    def _prompts(self, prompt: Prompts | None) -> list[str]:
        return list_prompts(self.prompt if prompt is None else prompt)

    def _sampling(self, generation_len: int | None) -> Sampling:
        limit = checked_length(generation_len) or self.generation_len
        return Sampling(max_tokens=limit, stop_token_ids=self._stop_ids)

    def _lora_ids(self, mapping: Sequence[int] | None, count: int) -> list[int]:
        if mapping is not None and len(mapping) != count:
            raise AdapterMappingError(
                f"{count} prompts came with {len(mapping)} adapters; give one for each prompt"
            )
        return [0] * count if mapping is None else list(mapping)

    def _dump_first_runs(self, folder: PathLike, prompts: list[str], lora_ids: list[int]) -> None:
        """The engine has no named tensors, so the first batch is run once more, by name."""
        stepper, rows = Stepper(self._loaded, self._pad_id, self._stop_ids), self.batch_size
        first_batch = [self._llm.check(text) for text in prompts[: self.full_batch_size or rows]]
        for slot in reversed(range(0, len(first_batch), rows)):  # so the first prompt's is kept
            batch = first_batch[slot : slot + rows]
            stepper.prefill(batch, slot, lora_ids[slot : slot + len(batch)])
        write_io_files(*stepper.last_run, folder, "prefill", "aic_batch_io", True, reset=True)
        stepper.run(stepper.decode_inputs(), -1)
        write_io_files(*stepper.last_run, folder, "decode", "aic_batch_io", True)


def _print_as_it_goes(prompt: str, generation: Generation) -> Result:
    print(f"\nPrompt : {prompt}\nCompletion :", end="", flush=True)
    for piece in generation:
        print(piece.text, end="", flush=True)
    print()
    return generation.result()
