"""A model without weights, for testing what stands on a Runner.

Its KV is the tokens themselves, written to and read back from the pages. So a wrong, stale or
wrongly shared page changes the logits, just as with a real model.
"""

import threading
import zlib
from itertools import count

import numpy as np

from qiln import LLM
from qiln.info import ModelInfo
from qiln.options import Options
from qiln.runner import Limits
from qiln.store.artifacts import Package
from tests.support.checkpoints import VOCAB


def noise(history, adapter, vocab=VOCAB):
    """Logits that depend on every token so far, and on the adapter."""
    seed = zlib.crc32(repr((list(history), adapter)).encode())
    return np.random.default_rng(seed).standard_normal(vocab, np.float32) * 2


def reciting(tokens, vocab=VOCAB):
    """A model that always continues with the token at that position of `tokens`."""

    def model(history, adapter):
        logits = np.zeros(vocab, np.float32)
        logits[tokens[len(history) % len(tokens)]] = 30
        return logits

    return model


class FakeRunner:
    def __init__(self, model=noise, **limits):
        defaults = {"vocab_size": VOCAB, "ctx_len": 64, "max_chunks": 4, "max_tokens": 16}
        self.limits = Limits(
            **{**defaults, "page_size": 4, "page_count": 64, "ragged": True, **limits}
        )
        self.model = model
        self.steps = []  # the number of tokens in each chunk of each step
        self.adapters = {0: None}
        self.closed = False
        self.entered = threading.Semaphore(0)  # released as each step begins
        self.gate = None  # if set to a semaphore, each step waits for it
        self._kv = {}
        self._ids = count(1)

    def step(self, chunks):
        self.entered.release()
        if self.gate:
            assert self.gate.acquire(timeout=60)
        limits, size = self.limits, self.limits.page_size
        assert not self.closed and 0 < len(chunks) <= limits.max_chunks
        assert sum(len(chunk.tokens) for chunk in chunks) <= limits.max_tokens
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        for chunk in chunks:
            assert 0 <= chunk.logits <= len(chunk.tokens) <= limits.ctx_len - chunk.start
            assert all(0 <= page < limits.page_count for page in chunk.pages)
            for at, token in enumerate(chunk.tokens, chunk.start):
                self._kv[chunk.pages[at // size], at % size] = (
                    at,
                    token,
                    self.adapters[chunk.adapter],
                )
        rows = []
        for chunk in chunks:
            end, adapter = chunk.start + len(chunk.tokens), self.adapters[chunk.adapter]
            cached = [self._kv[chunk.pages[at // size], at % size] for at in range(end)]
            assert [(at, by) for at, _, by in cached] == [(at, adapter) for at in range(end)]
            history = [token for _, token, _ in cached]
            rows += [
                self.model(history[: at + 1], adapter) for at in range(end - chunk.logits, end)
            ]
        return np.array(rows, np.float32).reshape(len(rows), limits.vocab_size)

    def hold(self):
        """From now on, a step waits until `allow` lets it run."""
        self.entered, self.gate = threading.Semaphore(0), threading.Semaphore(0)

    def allow(self, steps=10_000):
        self.gate.release(steps)

    def await_step(self):
        assert self.entered.acquire(timeout=60)

    def load_adapter(self, adapter):
        id_ = next(self._ids)
        self.adapters[id_] = adapter.digest
        return id_

    def unload_adapter(self, adapter_id):
        del self.adapters[adapter_id]

    def close(self):
        self.closed = True


def fake_llm(folder, runner=None, *, stop_ids=(), **engine_options):
    """An LLM with the tokenizer in `folder`, if it has one."""
    runner = runner or FakeRunner()
    limits = runner.limits
    info = ModelInfo(
        "fake", limits.vocab_size, limits.ctx_len, None, (), (), 1, "float32", stop_ids=stop_ids
    )
    return LLM.from_runner(Package(folder, "fake", info, Options(), {}), runner, **engine_options)
