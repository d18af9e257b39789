"""The figures of `qiln bench`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from qiln.errors import OptionError
from qiln.llm import LLM
from qiln.measure import NEW_TOKENS, PROMPT_TOKENS, SEQUENCES, speed
from qiln.progress import track
from qiln.targets.cpu.run.runner import CpuRunner


def speed_report(
    llm: LLM,
    *,
    repeats: int,
    profile: bool,
    prompt_tokens: int | None = None,
    max_tokens: int | None = None,
    sequences: int | None = None,
    depth: int | None = None,
) -> dict[str, Any]:
    """A size that is left out is the usual one, or as much of it as the model has room for."""
    runner, start = llm.runner, depth or speed.SHORT_PROMPT
    prompt = prompt_tokens or min(PROMPT_TOKENS, llm.ctx_len - 1)
    new = max_tokens or max(1, min(NEW_TOKENS, llm.ctx_len - start - 1))
    sequences = sequences or min(SEQUENCES, llm.limits.max_chunks)
    if (longest := max(prompt, start + new) + 1) > llm.ctx_len:
        raise OptionError(f"this needs {longest} positions, but --ctx-len is {llm.ctx_len}")
    if sequences > llm.limits.max_chunks:
        raise OptionError(f"--sequences {sequences} needs --max-batch {sequences} or more")
    if profile and not isinstance(runner, CpuRunner):
        raise OptionError("--profile needs the cpu target")
    jobs: dict[str, Callable[[], float]] = {
        "prefill": lambda: prompt / speed.time_to_first_token(llm, prompt),
        "decode": lambda: speed.decode_rate(llm, new, depth=depth),
        "batch": lambda: speed.decode_rate(llm, new, sequences),
    }
    speed.decode_rate(llm, 1)  # brings the weights into memory
    rounds = [[job() for job in jobs.values()] for _ in track(range(repeats), "measuring")]
    rates = dict(zip(jobs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    report: dict[str, Any] = {
        "model": llm.info.name,
        **{name: getattr(llm.options, name) for name in ("target", "weights", "kv")},
        "prompt_tokens": prompt,
        "sequences": sequences,
        "tokens_per_second": rates,
        "first_token_seconds": prompt / rates["prefill"],
    }
    if isinstance(runner, CpuRunner):
        report["threads"], report["instruction_set"] = runner.threads, runner.instruction_set
        bandwidth = speed.bandwidth(llm, runner, min(new, 16))
        report["read_bytes_per_second"], report["decode_share_of_read"] = bandwidth
        for name, job in jobs.items() if profile else ():
            started = time.perf_counter()
            seconds = speed.profile(runner, job)
            seconds["outside the step"] = time.perf_counter() - started - sum(seconds.values())
            report.setdefault("profile", {})[name] = seconds
    return report
