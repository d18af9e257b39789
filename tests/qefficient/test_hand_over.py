"""Prefill in one session and decode in another."""

import numpy as np
import pytest

from QEfficient import QEFFAutoModelForCausalLM
from QEfficient.generation.cloud_infer import QAICInferenceSession
from tests.qefficient.test_session import CACHES, step
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import assert_logits_match, reference_logits
from tests.support.qefficient import refused

WINDOW, CONTEXT = 8, 256
IDS = np.random.default_rng(0).integers(200, size=204).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return tiny_checkpoint(folder, "gpt_oss", sliding_window=WINDOW)


@pytest.fixture(scope="module")
def wanted(folder):
    return reference_logits(folder, IDS)


@pytest.fixture
def session(folder, float32_kv):
    model = QEFFAutoModelForCausalLM.from_pretrained(folder)
    return lambda **x: QAICInferenceSession(model.compile(ctx_len=CONTEXT, num_cores=1, **x))


def caches(outputs):
    return {name: outputs[f"{name}_RetainedState"] for name in CACHES}


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_chunks_and_steps_that_each_bring_their_caches(session, wanted, target):
    prefill = session(prefill_seq_len=64, prefill_only=True, enable_chunking=True, target=target)
    decode, held = session(prefill_seq_len=1, prefill_only=False, target=target), {}
    for start in range(0, 200, 64):
        held = caches(
            prefill.run(step(IDS[:200][start : start + 64], start=start, width=64) | held)
        )
    for place in range(200, 204):
        outputs = decode.run(step([IDS[place]], start=place, width=1) | held)
        assert_logits_match(outputs["logits"][0], wanted[place : place + 1])
        held = caches(outputs)


def test_an_unchunked_prefill_gives_windows_that_a_script_turns_into_rings(session, wanted):
    prefill = session(prefill_seq_len=CONTEXT, prefill_only=True)
    decode = session(prefill_seq_len=1)
    for length in (5, WINDOW, 197):
        held = caches(prefill.run(step(IDS[:length], width=CONTEXT)))
        assert [held[name].shape[2] for name in CACHES] == [WINDOW, WINDOW, CONTEXT, CONTEXT]
        again = prefill.run(step([IDS[length]], start=length, width=1) | held)
        assert_logits_match(again["logits"][0], wanted[length : length + 1])
        if length >= WINDOW:
            held |= {name: np.roll(held[name], length % WINDOW, 2) for name in CACHES[:2]}
        for place in range(length, length + 3):
            outputs, held = decode.run(step([IDS[place]], start=place, width=1) | held), {}
            assert_logits_match(outputs["logits"][0], wanted[place : place + 1])


def test_a_row_that_is_idle_at_the_hand_over_keeps_its_window(session, wanted):
    prefill = session(prefill_seq_len=CONTEXT, batch_size=2, prefill_only=True, retain_full_kv=True)
    decode = session(prefill_seq_len=1, batch_size=2)
    held = caches(prefill.run(step(IDS[:200], IDS[:200], width=CONTEXT)))
    first = step([IDS[200]], [], start=200, width=1)
    with refused(ValueError, "slot 1 has none"):
        decode.run(first | {name: held[name][:, :, :WINDOW] for name in CACHES[:2]})
    returned = caches(decode.run(first | held))
    np.testing.assert_array_equal(returned["past_key.0"][1], held["past_key.0"][1])
    held["past_key.0"][:] = 0
    outputs = decode.run(step([], [IDS[200]], start=200, width=1))
    assert_logits_match(outputs["logits"][1], wanted[200:201])


def test_prefill_only_is_a_boolean(session):
    with refused(TypeError, "prefill_only must be"):
        session(prefill_only="no")
