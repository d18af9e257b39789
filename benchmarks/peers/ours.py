"""Qiln, through `LLM`, so that its figures include sampling, text and Python."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.peers.work import START_PROMPT, Passages, Workload
from qiln import LLM
from qiln.measure import speed
from qiln.measure.quality import Fidelity
from qiln.targets.cpu.program import WEIGHTS_FILE


def mean_kl(passages: Passages, logits: np.ndarray) -> float:
    fidelity = Fidelity()
    fidelity.add([], passages.reference, logits)
    return fidelity.kl


class Qiln:
    def __init__(self, model: str, weights: str, threads: int, kv: str | None = None):
        self.name = f"Qiln {weights}"
        self._options = {"weights": weights, "kv": kv, "threads": threads}
        self._model = model
        self.llm = LLM(model, prefix_cache=False, **self._options)
        speed.decode_rate(self.llm, 1)

    def size(self) -> int:
        return (self.llm.package.folder / WEIGHTS_FILE).stat().st_size

    def rate(self, work: Workload) -> float:
        if work.new:
            return speed.decode_rate(self.llm, work.new, work.sequences, work.prompt)
        return work.prompt / speed.time_to_first_token(self.llm, work.prompt)

    def bandwidth(self) -> tuple[float, float]:
        return speed.bandwidth(self.llm, self.llm.runner, 16)

    def logits(self, windows: list[list[int]]) -> np.ndarray:
        return np.concatenate([Passages.scored(self.llm.logits(ids)) for ids in windows])

    def kl(self, passages: Passages) -> float:
        return mean_kl(passages, self.logits(passages.windows))

    def start_command(self) -> list[str | Path]:
        flags = [f"--{name}={value}" for name, value in self._options.items() if value]
        command = ["run", self._model, START_PROMPT, "--raw", "--max-tokens=1", *flags]
        return [sys.executable, "-m", "qiln", *command]

    def close(self) -> None:
        self.llm.close()
