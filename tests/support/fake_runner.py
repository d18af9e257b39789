"""A model without weights, for testing what stands on a Runner.

Its KV is the tokens themselves, marked by their further inputs, with a running digest that is also
its recurrent state. So a wrong, stale or wrongly shared page or state fails an assertion or changes
the logits.
"""

import threading
import zlib
from array import array
from dataclasses import replace
from itertools import count

import numpy as np

from qiln import LLM
from qiln.engine.source_runner import SourceRunner
from qiln.engine.span_rows import SpanRows
from qiln.info import GraphInfo, ModelInfo
from qiln.options import Options
from qiln.runner import Limits, StepResult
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


_MARK = 2**24  # above every token
FIXED = {"shares_pages": False, "ragged": False, "live_adapters": False}
HYBRID = {"window": 6, "window_page_count": 64, "state_slots": 16}


def _marked(chunk):
    """A token with an unusual input counts as another. So does one that sees later tokens."""
    if not chunk.inputs:
        return list(chunk.tokens)
    own = np.arange(len(chunk.tokens))
    given = {name: np.asarray(values) for name, values in chunk.inputs.items()}
    rows = given["rows"][:, 0] * given["row_mask"] if "rows" in given else 0 * own
    turns = given.get("rotary_positions", own + chunk.start) - own - chunk.start
    facts = np.stack([rows, turns, given.get("token_type_ids", 0 * own)], 1).astype(int).tolist()
    marked = []
    for at, last in enumerate(given.get("visible_until", own + chunk.start) - chunk.start):
        assert at <= last < len(own), "the chunk ends inside a two-way span"
        seen = facts[at : last + 1], chunk.tokens[at : last + 1]
        mark = zlib.crc32(repr(seen).encode()) if last > at or any(facts[at]) else 0
        marked.append(chunk.tokens[at] + _MARK * mark)
    return marked


class FakeTower:
    """A second graph. Each of its rows depends on its place, and on all of the input."""

    def __init__(self, name):
        assert name == "tower"

    @classmethod
    def span_rows(cls, kept_bytes=0):
        declared = GraphInfo("tower", ("rows",), {"hidden": 1}, row_width=1)
        return SpanRows(SourceRunner(lambda name: declared, cls, kept_bytes))

    def step(self, chunks):
        (rows,) = (chunk.inputs["rows"] for chunk in chunks)
        return StepResult({"hidden": rows.cumsum(0) + rows.sum()}, [None])


class FakeRunner:
    def __init__(self, model=noise, overflows=None, output="logits", **limits):
        """From the token `overflows` on, a sequence's KV and logits are not finite."""
        defaults = {"vocab_size": VOCAB, "ctx_len": 64, "max_chunks": 4, "max_tokens": 16}
        defaults.update(dict.fromkeys(FIXED, True), page_size=4, page_count=64)
        self.limits = Limits(**{**defaults, **limits})
        self.overflows = overflows
        self.output = output
        self.width = self.limits.vocab_size  # of a row, which an adapter can widen
        self.model = model
        self.steps = []  # the number of tokens in each chunk of each step
        self.adapters = {0: None}
        self.closed = False
        self.entered = threading.Semaphore(0)  # released as each step begins
        self.gate = None  # if set to a semaphore, each step waits for it
        self._memory = {}
        self._ids = count(1)

    def step(self, chunks):
        self.entered.release()
        if self.gate:
            assert self.gate.acquire(timeout=60)
        limits = self.limits
        assert not self.closed and 0 < len(chunks) <= limits.max_chunks
        assert sum(len(chunk.tokens) for chunk in chunks) <= limits.max_tokens
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        for chunk in chunks:
            assert 0 <= chunk.wanted <= len(chunk.tokens) <= limits.ctx_len - chunk.start
            assert chunk.tokens and (
                not limits.whole_inputs or chunk.start == len(chunk.pages) == 0
            )
            if not limits.whole_inputs:
                self._write(chunk)
        rows, non_finite = [], []
        for chunk in chunks:
            end, adapter = chunk.start + len(chunk.tokens), self.adapters[chunk.adapter]
            history = _marked(chunk) if limits.whole_inputs else self._read(chunk)
            tokens = [each % _MARK for each in history]
            first = tokens.index(self.overflows) if self.overflows in tokens else end
            non_finite.append(max(first, chunk.start) if first < end else None)
            rows += [
                self.model(history[: at + 1], adapter) + (0 if at < first else np.nan)
                for at in range(end - chunk.wanted, end)
            ]
        rows = np.array(rows, np.float32).reshape(len(rows), self.width)
        return StepResult({self.output: rows}, non_finite)

    def memory(self, kind, index):
        return memoryview(self._values(kind, index)).cast("B")

    def _values(self, kind, index):
        limits = self.limits
        counts = limits.page_count, limits.window_page_count, limits.state_slots
        assert 0 <= index < counts[("page", "window_page", "state").index(kind)]
        if (kind, index) not in self._memory:
            self._memory[kind, index] = array("q", [0] * 2 * limits.page_size)
        return self._memory[kind, index]

    def _digests(self, chunk, tokens, digest=0):
        """For each token, a digest of it, of those before it and of the adapter."""
        salt = zlib.crc32(repr(self.adapters[chunk.adapter]).encode())
        return [digest := zlib.crc32(b"%d" % token, digest ^ salt) for token in tokens]

    def _entry(self, kind, pages, at):
        size = self.limits.page_size
        values = self._values(kind, pages[at // size])
        return values[at % size], values[size + at % size]

    def _write(self, chunk):
        limits, size = self.limits, self.limits.page_size
        before = self._entry("page", chunk.pages, chunk.start - 1)[1] if chunk.start else 0
        marked = _marked(chunk)
        digests = self._digests(chunk, marked, before)
        kinds = [("page", chunk.pages), ("window_page", chunk.window_pages)]
        for kind, pages in kinds[: 1 + bool(limits.window)]:
            for at, entry in enumerate(zip(marked, digests, strict=True), chunk.start):
                values = self._values(kind, pages[at // size])
                values[at % size], values[size + at % size] = entry
        if limits.state_slots:
            source, target = (self._values("state", slot) for slot in chunk.states)
            assert not chunk.start or source[0] == before
            target[0] = digests[-1]
            if chunk.settled:
                source[0] = digests[chunk.settled - 1]

    def _read(self, chunk):
        end, window = chunk.start + len(chunk.tokens), self.limits.window
        size, history, digests = self.limits.page_size, [], []
        for page in chunk.pages[: -(-end // size)]:
            values = self._values("page", page)
            history += values[:size]
            digests += values[size:]
        del history[end:], digests[end:]
        assert len(history) == end and digests == self._digests(chunk, history)
        for at in range(max(chunk.start - window + 1, 0), end) if window else ():
            assert self._entry("window_page", chunk.window_pages, at) == (history[at], digests[at])
        return history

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


def fake_llm(folder, runner=None, *, stop_ids=(), speech=None, **engine_options):
    """An LLM with the tokenizer in `folder`, if it has one."""
    runner = runner or FakeRunner()
    limits = runner.limits
    graphs = (GraphInfo("fake", ("input_ids",), {runner.output: limits.vocab_size}),)
    info = ModelInfo(
        "fake", limits.vocab_size, limits.ctx_len, None, graphs, (), 1, "float32", stop_ids=stop_ids
    )
    info = replace(info, speech=speech)
    return LLM.from_runner(Package(folder, "fake", info, Options(), {}), runner, **engine_options)
