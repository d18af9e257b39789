"""Generating text, and a prompt's logits: from a caller's arguments to checked requests."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qiln.engine.requests.intake import Intake, PromptLike, list_prompts, one_each
from qiln.engine.requests.validated import ValidatedRequest
from qiln.engine.sampling.settings import Sampling
from qiln.errors import CapacityError, RequestError, UnsupportedError
from qiln.info import ModelInfo
from qiln.inputs import whole_number
from qiln.llm.requests import Requests
from qiln.prompt import Prompt
from qiln.runner import Floats
from qiln.series import as_inputs, as_list
from qiln.wording import size_text

Samplings = Sampling | Sequence[Sampling] | None

_GREEDY = Sampling()
_MEMORY_SHARE = 0.75  # for logits: the weights, the KV and the system need the rest


class PromptChecker:
    """All of this runs in the caller's thread."""

    def __init__(self, info: ModelInfo, requests: Requests, longest_chunk: int) -> None:
        self._info, self._requests, self._longest_chunk = info, requests, longest_chunk

    def check(
        self, prompt: PromptLike, sampling: Sampling | None, adapter: str | None
    ) -> ValidatedRequest:
        return self._check_each([prompt], [sampling], [adapter])[0]

    def check_all(self, prompts: Any, samplings: Any, names: Any) -> list[ValidatedRequest]:
        prompts, names = list_prompts(as_inputs("prompts", prompts)), as_list(names)
        samplings = one_each("Sampling settings", as_list(samplings), len(prompts))
        return self._check_each(prompts, samplings, one_each("adapters", names, len(prompts)))

    def _check_each(
        self, prompts: Sequence[PromptLike], samplings: Sequence[Any], names: Sequence[Any]
    ) -> list[ValidatedRequest]:
        self._requests.worker.check_alive()
        if not self._info.generates:
            from qiln.llm.pooled import tasks_of

            methods = " or ".join(tasks_of(self._info, None))
            raise UnsupportedError(f"this model gives vectors or scores, not text; use {methods}")
        requests: list[ValidatedRequest] = []
        for index, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
            adapter = self._requests.adapters.get(names[index])
            if adapter and adapter.labels is not None:
                raise RequestError(f"adapter {names[index]!r} is a classifier; use classify")
            intake = self._requests.intake_of(adapter)
            # The choices of one request repeat one prompt, which is read once.
            repeated = index and prompt is prompts[index - 1] and requests[-1].intake is intake
            try:
                read = requests[-1].prompt if repeated else self._read(prompt, intake)
                sampling = _GREEDY if sampling is None else sampling
                intake.check(read, sampling)
                requests.append(ValidatedRequest(read, sampling, adapter, intake))
            except RequestError as error:
                if len(prompts) == 1:
                    raise
                raise type(error)(f"prompts[{index}]: {error}") from None
        return requests

    def _read(self, given: PromptLike, intake: Intake) -> Prompt:
        prompt = intake.read_prompt(given)
        if self._info.source or prompt.source:
            from qiln.engine.requests.span_checks import with_source

            prompt = with_source(prompt, self._info, intake.ctx_len)
        if prompt.spans:
            from qiln.engine.requests.span_checks import check_spans

            check_spans(prompt, self._info, self._longest_chunk)
        return prompt


def repeat(requests: Iterable[ValidatedRequest], n: int) -> list[ValidatedRequest]:
    """`n` of each in a row. Choice i has the request's seed plus i."""
    n, repeated = whole_number("n", n, RequestError, 1), []
    for request in requests:
        repeated.append(request)
        sampling, seed = request.sampling, request.sampling.seed
        for choice in range(1, n):
            own = sampling if seed is None else replace(sampling, seed=seed + choice)
            repeated.append(replace(request, sampling=own))
    return repeated


def allocate_logits(tokens: int, vocab_size: int) -> Floats:
    """The system promises memory that it lacks, and would kill the process as the rows fill."""
    from qiln.targets.cpu.machine import total_memory

    size = tokens * vocab_size * 4
    try:
        if size <= total_memory() * _MEMORY_SHARE:
            return np.empty((tokens, vocab_size), np.float32)
    except MemoryError:
        pass
    raise CapacityError(
        f"the logits of {tokens} tokens take {size_text(size)}, too much for the memory here; "
        "shorten the prompt, or score it with Sampling(max_tokens=0, prompt_logprobs=N)"
    )
