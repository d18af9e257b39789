"""The workloads, which are the same for every engine."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

SHORT_PROMPT = 16
NEW_TOKENS = 64
START_PROMPT = "Why is the sky blue?"


@dataclass(frozen=True)
class Workload:
    title: str
    prompt: int
    new: int = 0  # 0 times the prompt itself
    sequences: int = 1


WORKLOADS = {
    "prefill": Workload("prefill 512", 512),
    "decode": Workload("decode", SHORT_PROMPT, NEW_TOKENS),
    "deep": Workload("decode at 2048", 2048, NEW_TOKENS),
    "batch8": Workload("8 sequences", SHORT_PROMPT, NEW_TOKENS, 8),
    "batch16": Workload("16 sequences", SHORT_PROMPT, NEW_TOKENS, 16),
}


@dataclass(frozen=True)
class Passages:
    """Windows of token ids. As in llama.cpp's tool, the second half of each is scored."""

    windows: list[list[int]]
    reference: np.ndarray  # float32 logits of the scored positions

    @staticmethod
    def scored(logits: np.ndarray) -> np.ndarray:
        return logits[len(logits) // 2 : -1]


class Engine(Protocol):
    name: str

    def size(self) -> int: ...
    def rate(self, work: Workload) -> float: ...
    def kl(self, passages: Passages) -> float: ...
    def start_command(self) -> list[str | Path]:
        """A new process that prints one token and exits."""

    def close(self) -> None: ...


def run(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr
