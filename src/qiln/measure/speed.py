"""Rates as a caller of `LLM` sees them, Python included. The LLM's prefix cache must be off."""

import random
import statistics
from collections.abc import Callable

import numpy as np

from qiln import _native
from qiln.engine.sampling.settings import Sampling
from qiln.llm import LLM
from qiln.targets.cpu.program import WEIGHTS_FILE
from qiln.targets.cpu.run.runner import CpuRunner

SHORT_PROMPT = 16


def random_prompts(vocab_size: int, count: int, length: int) -> list[list[int]]:
    dice = random.Random(0)
    return [[dice.randrange(vocab_size) for _ in range(length)] for _ in range(count)]


def time_to_first_token(llm: LLM, length: int) -> float:
    prompts = random_prompts(llm.info.vocab_size, 1, length)
    return llm.generate(prompts, Sampling(max_tokens=1, ignore_eos=True))[0].timings.total


def decode_rate(llm: LLM, tokens: int, sequences: int = 1, depth: int | None = None) -> float:
    """Tokens per second over all sequences, after prompts of `depth` tokens."""
    # Short prompts fit one step together, so that every sequence decodes over the same interval.
    depth = depth or max(1, min(SHORT_PROMPT, (llm.options.prefill_chunk or 1) // sequences))
    prompts = random_prompts(llm.info.vocab_size, sequences, depth)
    wanted = Sampling(max_tokens=tokens + 1, ignore_eos=True)
    results = [generation.result() for generation in llm.submit_all(prompts, wanted)]
    return sum(result.timings.decode_rate for result in results)


def bandwidth(llm: LLM, runner: CpuRunner, tokens: int, turns: int = 5) -> tuple[float, float]:
    """Bytes per second in the fastest read of the weights, and the share that decode reaches.

    The two alternate quickly, because a shared machine's bandwidth changes by the second.
    """
    weights = np.memmap(llm.package.folder / WEIGHTS_FILE, np.uint8, mode="r")
    reads, shares = [], []
    for _ in range(turns):
        decoded = runner.least_bytes_per_token * decode_rate(llm, tokens)
        seconds = statistics.median(_native.time_reads(weights, runner.threads, 3))
        reads.append(len(weights) / seconds)
        shares.append(decoded / reads[-1])
    return statistics.median(reads), statistics.median(shares)


def profile(runner: CpuRunner, work: Callable[[], object]) -> dict[str, float]:
    """The seconds that `work` spends in each kind of native op, the largest first."""
    runner.model.start_profile()
    try:
        work()
    finally:
        seconds = runner.model.stop_profile() or {}
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
