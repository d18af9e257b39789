"""The runs that the shared runner makes of a step, seen by a session that holds no model."""

import numpy as np
import pytest

from qiln.info import GraphInfo, KvShape, ModelInfo
from qiln.options import Options
from qiln.runner import Chunk
from qiln.targets.fixed.runner import FixedRunner
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.signature import signature_for


class SummingSession(Session):
    """Caches tokens as plain ONNX would. A row's logit is a weighted sum of all that it sees."""

    def __init__(self, form, slots, chunk, ctx_len):
        graph = GraphInfo(
            "decoder", ("input_ids",), {"logits": 100}, kv=(KvShape(1, 1),), form=form
        )
        info = ModelInfo("sum", 100, ctx_len, None, (graph,), (), 0, "float32")
        options = Options(max_batch=slots, prefill_chunk=chunk, ctx_len=ctx_len)
        super().__init__(signature_for(info, graph, options))
        self.runner = FixedRunner(self, info, graph)
        self.cache, self.shapes = np.zeros((slots, ctx_len)), []

    def _run(self, specialisation, inputs, outputs):
        tokens, positions = inputs["input_ids"], inputs["position_ids"]
        slots = inputs["batch_index"][:, 0] if "batch_index" in inputs else range(len(tokens))
        assert len(set(slots)) == len(tokens), "an idle row must have a slot to itself"
        self.shapes.append(tokens.shape)
        logits = np.zeros((len(tokens), 1, 100), np.float32)
        for row, slot in enumerate(slots):
            self.cache[slot, positions[row]] = tokens[row]
            logits[row] = checksum(self.cache[slot, : positions[row].max() + 1])
        return {"logits": logits}

    def _release(self):
        pass


def checksum(tokens):
    return np.dot(tokens, np.arange(1, len(tokens) + 1))


@pytest.mark.parametrize("form", ["plain", "slots"])
def test_any_schedule_reaches_the_full_context_unharmed(form):
    rng = np.random.default_rng(0)
    for _ in range(150):
        slots, ctx_len = int(rng.integers(1, 5)), int(rng.integers(1, 20))
        chunk = int(rng.integers(1, ctx_len + 1))
        runner = SummingSession(form, slots, chunk, ctx_len).runner
        texts, done = rng.integers(1, 100, (slots, ctx_len)), [0] * slots
        while min(done) < ctx_len:
            chunks, want = [], []
            for slot in rng.permutation(slots)[: rng.integers(0, slots + 1)]:
                if (start := done[slot]) < ctx_len:
                    stop = done[slot] = int(rng.integers(start + 1, ctx_len + 1))
                    count = min(int(rng.choice([0, 1, 1, 2, 99])), stop - start)
                    chunks.append(Chunk(texts[slot, start:stop], start, [slot], wanted=count))
                    want += [checksum(texts[slot, : at + 1]) for at in range(stop - count, stop)]
            assert runner.step(chunks).logits[:, 0].tolist() == want


@pytest.mark.parametrize(
    ("form", "runs"),
    [("slots", [(1, 8), (1, 8), (1, 8), (4, 1)]), ("plain", [(4, 8), (4, 8), (4, 1)])],
)
def test_a_step_takes_no_more_runs_than_it_needs(form, runs):
    session = SummingSession(form, slots=4, chunk=8, ctx_len=32)
    lengths = [16, 1, 9, 1]
    session.runner.step([Chunk([5] * n, 0, [slot]) for slot, n in enumerate(lengths)])
    assert session.shapes == runs
