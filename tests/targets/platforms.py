"""The places that a test can run on, and what each needs."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from qiln import LLM
from tests.support.checkpoints import BOS
from tests.support.oracle import TOLERANCE, logit_error, reference_greedy, reference_logits
from tests.support.qaic import stand_in_sdk

CTX_LEN, CHUNK, SLOTS = 32, 8, 3
FLOAT16_TOLERANCE = 2e-2

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@dataclass(frozen=True)
class Platform:
    options: dict = field(hash=False)
    stand_in: bool = False
    tolerance: float = TOLERANCE

    def installed(self, folder):
        return stand_in_sdk(folder) if self.stand_in else nullcontext()

    def open(self, model, **options):
        sizes = {"ctx_len": CTX_LEN, "prefill_chunk": CHUNK, "max_batch": SLOTS}
        return LLM(model, **{"weights": "exact", **sizes, **self.options, **options})

    def assert_logits(self, got, want):
        assert logit_error(got, want) <= self.tolerance

    def assert_greedy(self, folder, prompt, tokens, count, adapter=None):
        if self.tolerance == TOLERANCE:
            assert tokens == reference_greedy(folder, prompt, count, adapter)
            return
        # Float16 may settle a near tie the other way, so each token must be the best, or nearly.
        assert len(tokens) == count
        rows = reference_logits(folder, [*prompt, *tokens[:-1]], adapter)[len(prompt) - 1 :]
        shortfall = rows.max(-1) - rows[np.arange(count), tokens]
        assert shortfall.max() <= self.tolerance * np.abs(rows).max()


CPU = Platform({"target": "cpu", "kv": "float32", "threads": 1})
ORT = Platform({"target": "onnxruntime", "threads": 1})
TORCH = Platform({"target": "torch", "torch_device": "cpu", "threads": 1})
CUDA = Platform({"target": "torch", "torch_device": "cuda"})
STAND_IN = Platform({"target": "qaic"}, stand_in=True)
CARD = Platform({"target": "qaic"}, tolerance=FLOAT16_TOLERANCE)

QAIC = [
    pytest.param(STAND_IN, id="qaic-stand-in"),
    pytest.param(CARD, id="qaic-card", marks=pytest.mark.card),
]
FIXED_SHAPE = [
    pytest.param(ORT, id="onnxruntime"),
    pytest.param(TORCH, id="torch"),
    pytest.param(CUDA, id="torch-cuda", marks=needs_cuda),
    *QAIC,
]
EVERY = [pytest.param(CPU, id="cpu"), *FIXED_SHAPE]


def random_ids(length, seed=0):
    return np.random.default_rng([seed, length]).integers(0, BOS, length).tolist()
