"""Generation on a compiled package."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from time import perf_counter
from typing import Any

import numpy as np

from QEfficient._active_adapter import active_lora_id
from QEfficient._errors import AdapterMappingError, EmptyRequestError, optional_library
from QEfficient._keywords import SAMPLER_KEYWORDS, sift_all
from QEfficient._package import get_compilation_dims
from QEfficient._padding import padding_check_and_fix
from QEfficient._sampler import checked_params
from QEfficient._target import PathLike
from QEfficient.generation._bertstyle import latency_stats_bertstyle
from QEfficient.generation._exec_info import (
    CloudAI100ExecInfo,
    Ids,
    PerfMetrics,
    measured_info,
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
from QEfficient.generation._queue import SlotQueue
from QEfficient.generation._sampled import sampled_streams
from QEfficient.generation._stepping import Stepper, Tensors
from QEfficient.generation._streaming import print_as_it_goes, result_of
from QEfficient.generation.cloud_infer import QAICInferenceSession, session_for
from qiln import LLM, Sampling
from qiln.engine.generation import cancelling
from qiln.engine.results import Piece, Result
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
    **unused: Any,
) -> CloudAI100ExecInfo:
    """One completion per prompt, in order. `session` saves loading the package again."""
    for_sampler = {name: unused.pop(name) for name in SAMPLER_KEYWORDS if name in unused}
    sift_all("cloud_ai_100_exec_kv", unused)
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
        **for_sampler,
    )
    exec_info = generator.generate(prompts, generation_len, stream, prompt_to_lora_id_mapping)
    print_latency_stats_kv(prompts, exec_info, automation)
    return exec_info


def checked_length(generation_len: Any) -> int | None:
    if generation_len is None or generation_len is False:
        return None
    return whole_number("generation_len", generation_len, EmptyRequestError, 1)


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
        **unused: Any,
    ) -> None:
        for_sampler = {name: unused.pop(name) for name in SAMPLER_KEYWORDS if name in unused}
        sift_all("TextGeneration", unused)
        self.tokenizer, self.qpc_path, self.prompt = tokenizer, qpc_path, prompt
        self.generation_len, self.device_id = checked_length(generation_len), device_id
        self.enable_debug_logs, self.stream = enable_debug_logs, stream
        self.write_io_dir, self.is_tlm = write_io_dir, is_tlm
        self.session = session_for(qpc_path, device_id, enable_debug_logs, session)
        self._loaded = loaded = self.session.loaded
        signature = loaded.program.signature
        if not loaded.graph.generates:
            raise OptionError(f"{qpc_path} gives vectors, not text; give a decoder's package")
        if loaded.package.info.main.form == "cacheless":
            raise OptionError("this package has no KV cache; run it with latency_stats_bertstyle")
        self.batch_size, self.prefill_seq_len = signature.dims("input_ids")
        self.vocab_size = signature.dims("logits")[-1]
        self.ctx_len, self.full_batch_size = loaded.ctx_len, loaded.full_batch_size
        if ctx_len is not None:  # a smaller one is a limit
            self.ctx_len = min(whole_number("ctx_len", ctx_len, OptionError, 2), self.ctx_len)
        for name, given in (("ctx_len", ctx_len), ("full_batch_size", full_batch_size)):
            if given is not None and given != getattr(self, name):
                raise OptionError(
                    f"{name}={given}, but the package was compiled with {getattr(self, name)}; "
                    "leave it out, or compile again"
                )
        if bool(is_tlm) != bool(loaded.draft_lengths):
            raise OptionError(
                f"is_tlm={is_tlm}, but the package was compiled with num_speculative_tokens="
                f"{max(loaded.draft_lengths, default=None)}; "
                f"pass is_tlm={not is_tlm}, or compile again"
            )
        self._sampling_params = checked_params(loaded.views.sampler, signature, **for_sampler)
        self.session.skip_buffers(filter(is_state, self.session.binding_index_map))
        self.set_tokenizer_params()
        self.generated_ids: list[Ids] | Ids | None = None
        slots = self.full_batch_size
        self.batch_index = None if slots is None else np.arange(slots, dtype=np.int64)[:, None]
        self.batch_index_prefill: Ids | None = None  # the slot of the last prefill

    @cached_property
    def streamer(self) -> Any:
        """For scripts that print as they step by hand."""
        return optional_library("transformers").TextStreamer(self.tokenizer)

    @property
    def decode_input_ids(self) -> Ids:
        return self._stepper.next_column("input_ids")

    @decode_input_ids.setter
    def decode_input_ids(self, tokens: Ids) -> None:
        self.decode_input_ids[:] = tokens

    @property
    def decode_pos_ids(self) -> Ids:
        return self._stepper.next_column("position_ids")

    @decode_pos_ids.setter
    def decode_pos_ids(self, positions: Ids) -> None:
        self.decode_pos_ids[:] = positions

    def set_tokenizer_params(self) -> None:
        """Takes up the tokenizer again, after the caller has changed it."""
        padding_check_and_fix(self.tokenizer)
        self._loaded.llm(self.tokenizer)
        self._pad_id, self._stop_ids = self._loaded.pad_id, self._loaded.stop_ids
        self._start_stepping()

    def cloud_ai_100_exec_kv_helper(
        self, prompt: Prompts, generation_len: int | None = None
    ) -> CloudAI100ExecInfo:
        """Flat texts and one array of ids, with or without continuous batching."""
        return self._generate(prompt, generation_len, self.stream)

    def regular_model_execution(
        self, prompt: Prompts, generation_len: int | None
    ) -> tuple[float, float, float, float, list[str]]:
        """Returns the four figures, and the texts."""
        info = self._generate(prompt, generation_len, self.stream)
        return (*info.perf_metrics, info.generated_texts)

    def continuous_batching_execution(
        self, prompt: Prompts, prompt_queue: deque[str], generation_len: int | None
    ) -> tuple[float, float, float, float, list[str]]:
        """Runs and empties the queue. `prompt`, upstream's copy of it, is not needed."""
        result = self.regular_model_execution(list(prompt_queue), generation_len)
        prompt_queue.clear()
        return result

    def generate(
        self,
        prompt: Prompts,
        generation_len: int | None = None,
        stream: bool = True,
        prompt_to_lora_id_mapping: Sequence[int] | None = None,
        *,
        automation: bool = False,
        **unused: Any,
    ) -> CloudAI100ExecInfo:
        sift_all("generate", unused)
        info = self._generate(
            prompt, generation_len, stream and not automation, prompt_to_lora_id_mapping
        )
        if self.full_batch_size is None:
            texts, ids = info.generated_texts, np.asarray(info.generated_ids)
            batches = [slice(n, n + self.batch_size) for n in range(0, len(ids), self.batch_size)]
            info.generated_texts = [texts[batch] for batch in batches]
            info.generated_ids = self.generated_ids = [ids[batch] for batch in batches]
        return info

    def _generate(
        self,
        prompt: Prompts,
        generation_len: int | None,
        stream: bool,
        prompt_to_lora_id_mapping: Sequence[int] | None = None,
    ) -> CloudAI100ExecInfo:
        start = perf_counter()
        prompts, sampling = self._prompts(prompt), self._sampling(generation_len)
        lora_ids = self._lora_ids(prompt_to_lora_id_mapping, len(prompts))
        adapters = [self._loaded.adapter_name(lora_id) for lora_id in lora_ids]
        if self.write_io_dir is not None and prompts:
            self._dump_first_runs(self.write_io_dir, prompts, lora_ids)
        results: list[Result]
        if stream or self._sampling_params:
            with self._streams(prompts, sampling, lora_ids) as runs:
                results = list(
                    map(print_as_it_goes, prompts, runs) if stream else map(result_of, runs)
                )
        else:
            llm = self._loaded.engine(self.tokenizer)
            results = llm.generate(prompts, self._fitted(sampling, prompts), adapters)
        seconds = perf_counter() - start
        info = measured_info(self.batch_size, results, self.ctx_len, self._pad_id, seconds)
        self.generated_ids = info.generated_ids
        return info

    @contextmanager
    def _streams(
        self, prompts: list[str], sampling: Sampling, lora_ids: list[int]
    ) -> Iterator[Sequence[Iterable[Piece]]]:
        loaded = self._loaded
        if self._sampling_params:
            ids, tokenizer = [self._llm.check(text) for text in prompts], self._llm.tokenizer
            assert tokenizer is not None  # it has just encoded the prompts
            limit = sampling.max_tokens or self.ctx_len
            yield sampled_streams(loaded, self._new_stepper(), tokenizer, ids, lora_ids, limit)
            return
        llm, samplings = loaded.engine(self.tokenizer), self._fitted(sampling, prompts)
        adapters = [loaded.adapter_name(lora_id) for lora_id in lora_ids]
        with cancelling() as runs:
            runs.extend(llm.submit_all(prompts, samplings, adapters, stream=True))
            yield runs

    def _fitted(self, sampling: Sampling, prompts: list[str]) -> Sampling | list[Sampling]:
        """The engine knows only the package's `ctx_len`, so a smaller one shortens each budget."""
        if self.ctx_len == self._loaded.ctx_len:
            return sampling
        rooms = [self.ctx_len - len(self._llm.check(text)) for text in prompts]
        if min(rooms, default=1) < 1:
            raise RequestError(f"a prompt fills ctx_len={self.ctx_len}; shorten it")
        most = sampling.max_tokens or self.ctx_len
        return [replace(sampling, max_tokens=min(room, most)) for room in rooms]

    def generate_stream_tokens(
        self, prompt: Prompts, generation_len: int | None = None
    ) -> Iterator[list[str]]:
        """Yields, step by step, each prompt's new text; "" for one that has finished."""
        prompts, sampling = self._prompts(prompt), self._sampling(generation_len)
        with self._streams(prompts, sampling, self._lora_ids(None, len(prompts))) as runs:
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
        limit = self._most_tokens(generation_len)
        prompts = [self._llm.check(text) for text in self._prompts(prompt)]
        slot = 0 if decode_batch_id is None else int(np.asarray(decode_batch_id).item())
        outputs = self._stepper.prefill(prompts, slot, self._lora_ids(None, len(prompts)))
        self.generated_ids = self._stepper.generated_ids
        self.batch_index_prefill = self._stepper.prefilled
        positions = np.array([[len(ids)] for ids in prompts], np.int64)
        return outputs, positions, min(limit, self.ctx_len - int(positions.min()))

    def prepare_decode_inputs(self) -> Tensors:
        return self._stepper.decode_inputs()

    def run_decode(self, decode_inputs: Tensors, generation_len: int | None) -> int:
        """Fills `generated_ids`, whose first token came from prefill. Returns the steps taken."""
        limit = self._most_tokens(generation_len)
        self.generated_ids = self._stepper.generated_ids
        return self._stepper.decode(decode_inputs, limit)

    def run_prefill_for_all_inputs(
        self, prompt_queue: deque[str], generation_len: int | None
    ) -> None:
        """Starts afresh, with a prompt from the queue in each slot."""
        checked_length(generation_len)
        self._start_stepping()
        with self._queued():
            self._queue.fill(prompt_queue, active_lora_id(self._loaded.path))

    def run_continuous_batching_decode(
        self, prompt_queue: deque[str], generation_len: int | None
    ) -> float:
        """Gives `generated_ids` a row for each prompt. Returns the seconds spent on refills."""
        limit = self._most_tokens(generation_len)
        with self._queued():
            return self._queue.drain(prompt_queue, limit, active_lora_id(self._loaded.path))

    @contextmanager
    def _queued(self) -> Iterator[None]:
        if self.full_batch_size is None:
            raise OptionError("the queue methods need a package compiled with full_batch_size")
        try:
            yield
        finally:
            self.generated_ids = self._queue.generated_ids
            self.batch_index_prefill = self._stepper.prefilled

    def _new_stepper(self) -> Stepper:
        return Stepper(
            self._loaded, self._pad_id, self._stop_ids, self.ctx_len, self._sampling_params
        )

    def _start_stepping(self) -> None:
        self._stepper = self._new_stepper()
        loaded, tokenizer = self._loaded, self.tokenizer  # not self, which would make a cycle
        self._queue = SlotQueue(self._stepper, lambda text: loaded.llm(tokenizer).check(text))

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

    def _most_tokens(self, generation_len: int | None) -> int:
        return checked_length(generation_len) or self.generation_len or self.ctx_len

    def _lora_ids(self, mapping: Sequence[int] | None, count: int) -> list[int]:
        mapping = None if mapping is None or not len(mapping) else mapping
        if mapping is not None and len(mapping) != count:
            raise AdapterMappingError(
                f"{count} prompts came with {len(mapping)} adapters; give one for each prompt"
            )
        return [active_lora_id(self._loaded.path)] * count if mapping is None else list(mapping)

    def _dump_first_runs(self, folder: PathLike, prompts: list[str], lora_ids: list[int]) -> None:
        """The engine has no named tensors, so the first batch is run once more, by name."""
        stepper, rows = self._new_stepper(), self.batch_size
        first_batch = [self._llm.check(text) for text in prompts[: self.full_batch_size or rows]]
        for slot in reversed(range(0, len(first_batch), rows)):  # so the first prompt's is kept
            batch = first_batch[slot : slot + rows]
            stepper.prefill(batch, slot, lora_ids[slot : slot + len(batch)])
        write_io_files(*stepper.last_run, folder, "prefill", "aic_batch_io", True, reset=True)
        stepper.run(stepper.decode_inputs())
        write_io_files(*stepper.last_run, folder, "decode", "aic_batch_io", True)
