"""The raw session of each fixed-shape target, driven by hand."""

import os

import numpy as np
import pytest

from qiln.errors import AdapterError, EngineError, RequestError, UnsupportedError
from qiln.runner import Chunk
from tests.support.checkpoints import VOCAB
from tests.support.oracle import reference_logits
from tests.targets.platforms import CHUNK, CTX_LEN, FIXED_SHAPE, SLOTS, random_ids

pytestmark = pytest.mark.parametrize("platform", FIXED_SHAPE, indirect=True, scope="module")

IDS = random_ids(6)
CACHE = [SLOTS, 2, CTX_LEN, 16]
STATES = ["past_key.0", "past_value.0", "past_key.1", "past_value.1"]


@pytest.fixture(scope="module")
def package(platform, tiny_llama):
    with platform.open(tiny_llama) as llm:
        return llm.package.folder


@pytest.fixture
def runner(platform, package):
    with platform.open(package) as llm:
        yield llm.runner


def prefill(ids, slot=1):
    padding = CHUNK - len(ids)
    return {
        "input_ids": np.array([ids + [0] * padding]),
        "position_ids": np.array([[*range(len(ids)), *[-1] * padding]]),
        "batch_index": np.array([[slot]]),
    }


def decode_last_token():
    """Row 0 works on slot 1; the others are idle."""
    return {
        "input_ids": np.array([IDS[-1:], [0], [0]]),
        "position_ids": np.array([[len(IDS) - 1], [-1], [-1]]),
        "batch_index": np.array([[1], [2], [0]]),
    }


def test_the_signature_lists_prefill_then_decode(runner):
    signature = runner.session.signature
    assert set(signature.inputs) == {"input_ids", "position_ids", "batch_index", *STATES}
    assert set(signature.outputs) == {"logits", *(f"{name}_RetainedState" for name in STATES)}
    for choice, (rows, length) in enumerate([(1, CHUNK), (SLOTS, 1)]):
        shapes = signature.allowed_shapes[choice]
        assert shapes[signature.binding("input_ids").index] == (8, [rows, length])
        assert shapes[signature.binding("logits").index] == (4, [rows, 1, VOCAB])
        assert signature.dims("past_value.1", choice) == CACHE


def test_state_is_retained_and_a_given_state_replaces_it(platform, runner, tiny_llama):
    session, want = runner.session, reference_logits(tiny_llama, IDS)
    saved = session.run(prefill(IDS[:-1]), session.signature.outputs)
    platform.assert_logits(saved["logits"][0], want[-2:-1])
    platform.assert_logits(session.run(decode_last_token())["logits"][0], want[-1:])

    session.run(prefill([9] * 5))
    with pytest.raises(AssertionError):
        platform.assert_logits(session.run(decode_last_token())["logits"][0], want[-1:])
    state = {name: saved[f"{name}_RetainedState"] for name in STATES}
    platform.assert_logits(session.run(decode_last_token() | state)["logits"][0], want[-1:])
    platform.assert_logits(saved["logits"][0], want[-2:-1])  # later runs have left it alone


def test_a_bad_run_is_refused_and_changes_nothing(platform, runner, tiny_llama):
    session, good = runner.session, prefill(IDS[:-1])
    session.run(good)
    bad = prefill([9] * 5)
    for inputs, complaint in [
        (bad | {"input_ids": np.zeros((1, 5), int)}, r"\[1, 5\].*allowed.*\[1, 8\].*\[3, 1\]"),
        (bad | {"past_key.0": np.zeros((1, 2), "f")}, r"past_key.0.*\[3, 2, 32, 16\]"),
        (bad | {"input_ids": np.full((1, CHUNK), VOCAB)}, "input_ids .* 0 to 299"),
        (bad | {"position_ids": np.full((1, CHUNK), CTX_LEN)}, "position_ids .* -1 to 31"),
        (bad | {"batch_index": np.array([[SLOTS]])}, "batch_index .* 0 to 2"),
        (bad | {"input_ids": np.zeros((1, CHUNK))}, "must be int64"),
        (bad | {"attention_mask": np.ones((1, CHUNK), int)}, "no tensor 'attention_mask'"),
        (bad | {"logits": np.zeros((1, 1, VOCAB), "f")}, "is an output"),
        ({"input_ids": bad["input_ids"]}, "lacks the input position_ids"),
    ]:
        with pytest.raises(RequestError, match=complaint):
            session.run(inputs)
    with pytest.raises(RequestError, match="logits"):
        session.run(bad, sized={"logits": np.zeros((SLOTS, 1, VOCAB), "f")})
    got = session.run(decode_last_token())["logits"][0]
    platform.assert_logits(got, reference_logits(tiny_llama, IDS)[-1:])


def test_only_an_active_session_of_this_process_runs(platform, runner, tiny_llama, monkeypatch):
    session = runner.session
    session.deactivate()
    with pytest.raises(EngineError, match="activate"):
        session.run(prefill(IDS))
    session.activate()
    got = session.run(prefill(IDS))["logits"][0]
    platform.assert_logits(got, reference_logits(tiny_llama, IDS)[-1:])
    with monkeypatch.context() as patch, pytest.raises(EngineError, match="fork"):
        patch.setattr(os, "getpid", lambda: -1)
        session.run(prefill(IDS))
    session.close()
    with pytest.raises(EngineError, match="closed"):
        session.run(prefill(IDS))


def test_an_overflow_does_not_reach_the_next_sequence_in_its_slot(platform, runner, tiny_llama):
    garbage = np.full((2, 20, 16), np.nan, np.float32)
    runner.write_kv(0, [1], garbage, garbage)
    runner.step([Chunk([5], 20, [1]), Chunk(random_ids(24), 0, [0])])
    runner.step([Chunk(IDS[:-1], 0, [1])])
    got, _ = runner.step([Chunk(IDS[-1:], len(IDS) - 1, [1]), Chunk([5], 24, [0])]).logits
    platform.assert_logits(got, reference_logits(tiny_llama, IDS)[-1])


def test_the_runner_refuses_what_its_shapes_cannot_hold(runner):
    for chunks, complaint in [
        ([Chunk([1, 2], CTX_LEN - 1, [0])], "outside the context"),
        ([Chunk([1], 0, [SLOTS])], "cache slot"),
        ([Chunk([1], 0, [1]), Chunk([2], 0, [1])], "share"),
        ([Chunk([1], 0, [0], wanted=2)], "cannot give"),
    ]:
        with pytest.raises(RequestError, match=complaint):
            runner.step(chunks)
    with pytest.raises(RequestError, match="at most 31"):
        runner.read_kv(0, [0], CTX_LEN)
    with pytest.raises(AdapterError):
        runner.step([Chunk([1], 0, [0], adapter=1)])
    with pytest.raises(UnsupportedError, match="adapters="):
        runner.load_adapter(None)
