"""`QAICInferenceSession`, driven by hand."""

import numpy as np
import pytest

import QEfficient
from QEfficient.generation.cloud_infer import QAICInferenceSession
from qiln.errors import UnsupportedError
from tests.support.checkpoints import PAD, tiny_checkpoint
from tests.support.oracle import assert_logits_match, reference_logits, reference_model
from tests.support.qefficient import CHUNK, CONTEXT, PROMPTS, refused

each_target = pytest.mark.parametrize("target", ["cpu", "onnxruntime", "torch"])
CACHES = ["past_key.0", "past_value.0", "past_key.1", "past_value.1"]
IDS = [297, 40, 7, 199, 23, 23, 150, 8, 61, 77, 2, 90]


def step(*rows, start=0, width=CHUNK):
    return {
        "input_ids": np.array([row + [PAD] * (width - len(row)) for row in rows]),
        "position_ids": np.array(
            [[*range(start, start + len(row)), *[-1] * (width - len(row))] for row in rows]
        ),
    }


def without_caches(path):
    session = QAICInferenceSession(path)
    names = session.input_names + session.output_names
    session.skip_buffers([name for name in names if name.startswith("past_")])
    return session


@each_target
def test_a_hand_written_loop(qpc, tokenizer, expected, target):
    session, ids = without_caches(qpc(target=target)), tokenizer.encode(PROMPTS[2])
    session.set_buffers({"logits": np.zeros((1, 1, 300), np.float32)})
    for start in range(0, len(ids), CHUNK):
        outputs = session.run(step(ids[start : start + CHUNK], start=start))
    tokens = [int(outputs["logits"].argmax())]
    for position in range(len(ids), CONTEXT - 1):
        outputs = session.run(step(tokens[-1:], start=position, width=1))
        tokens.append(int(outputs["logits"].argmax()))
    assert list(outputs) == ["logits"]
    assert [tokens] == expected(PROMPTS[2:3])


def test_bindings_and_allowed_shapes(qpc):
    session = QAICInferenceSession(qpc(full_batch_size=2), [0])
    assert session.input_names == ["input_ids", "position_ids", *CACHES, "batch_index"]
    assert session.output_names == ["logits", *(f"{name}_RetainedState" for name in CACHES)]
    index = session.binding_index_map
    ids, logits = session.bindings[index["input_ids"]], session.bindings[index["logits"]]
    assert (ids.name, ids.index, ids.type, ids.dir) == ("input_ids", 0, np.int64, "in")
    assert (logits.dir, logits.dims, logits.size) == ("out", [1, 1, 300], 1200)
    assert [shapes[0] for shapes in session.allowed_shapes] == [(8, [1, CHUNK]), (8, [2, 1])]
    assert session.allowed_shapes[1][index["past_key.1"]] == (4, [2, 2, CONTEXT, 16])


@each_target
def test_caches_come_out_and_go_in(qpc, tiny_llama, target):
    import torch

    outputs = QAICInferenceSession(qpc(target=target)).run(step(IDS[:7]))
    with torch.no_grad():
        layer = reference_model(tiny_llama)(torch.tensor([IDS[:7]])).past_key_values.layers[1]
    for name, wanted in (("past_key.1", layer.keys), ("past_value.1", layer.values)):
        np.testing.assert_allclose(outputs[f"{name}_RetainedState"][:, :, :7], wanted, atol=0.02)

    fresh = QAICInferenceSession(qpc(target=target))
    caches = {name: outputs[f"{name}_RetainedState"] for name in CACHES}
    fresh.run({**step(IDS[7:8], start=7, width=1), **caches})
    logits = fresh.run(step(IDS[8:9], start=8, width=1))["logits"]
    assert_logits_match(logits[0], reference_logits(tiny_llama, IDS[:9])[-1:])
    wiped = fresh.run({**step(IDS[8:9], start=8, width=1), "past_value.0": 0 * caches[CACHES[1]]})
    assert not wiped["past_value.0_RetainedState"][:, :, :8].any()
    np.testing.assert_array_equal(
        wiped["past_key.0_RetainedState"][:, :, :7], caches["past_key.0"][:, :, :7]
    )


def test_buffers_persist_and_slots_are_separate(qpc, tiny_llama):
    session = without_caches(qpc(full_batch_size=2))
    session.set_buffers({"batch_index": np.array([[1]])})
    session.run(step(IDS[:8]))
    session.run(step(IDS[8:11], start=8))
    session.run({**step(IDS[3:6]), "batch_index": np.array([[0]])})
    decode = {"input_ids": [[IDS[11]], [9]], "position_ids": [[11], [3]], "batch_index": [[1], [0]]}
    logits = session.run(decode)["logits"][:, 0]
    assert_logits_match(logits[:1], reference_logits(tiny_llama, IDS)[-1:])
    assert_logits_match(logits[1:], reference_logits(tiny_llama, [*IDS[3:6], 9])[-1:])
    with refused(ValueError, "share a batch_index"):
        session.run({**decode, "batch_index": [[1], [1]]})


def test_a_prefill_of_more_tokens_than_one_native_step(qpc, tiny_llama):
    rows = [IDS[:8], [], IDS[2:9], IDS[1:9], IDS[5:6]]
    logits = without_caches(qpc(batch_size=5)).run(step(*rows))["logits"]
    for row, got in zip(rows, logits, strict=True):
        if row:
            assert_logits_match(got, reference_logits(tiny_llama, row)[-1:])


@pytest.mark.parametrize("speculative", [3, CHUNK - 1])
def test_a_speculative_decode_scores_every_token(qpc, tiny_llama, speculative):
    session, width = without_caches(qpc(batch_size=3, num_speculative_tokens=speculative)), 1
    width += speculative
    assert session.allowed_shapes[1][0] == (8, [3, width])
    assert session.run(step(*[IDS[:4]] * 3))["logits"].shape == (3, 1, 300)
    session.set_buffers({"logits": np.zeros((3, width, 300), np.float32)})
    guesses = IDS[4 : 4 + width]
    logits = session.run(step(guesses, guesses[:2], guesses, start=4, width=width))["logits"]
    wanted = reference_logits(tiny_llama, IDS[: 4 + width])[4:]
    assert_logits_match(logits[0], wanted)
    assert_logits_match(logits[1, :2], wanted[:2])
    assert_logits_match(logits[2], wanted)


@each_target
def test_the_cacheless_graph(qpc, tiny_llama, target):
    session = QAICInferenceSession(qpc(kv=False, batch_size=2, prompt_len=12, target=target))
    assert (session.input_names, session.output_names) == (
        ["input_ids", "attention_mask"],
        ["logits"],
    )
    inputs = {
        "input_ids": [IDS, [PAD] * 7 + IDS[:5]],
        "attention_mask": [[1] * 12, [0] * 7 + [1] * 5],
    }
    assert_logits_match(
        session.run(inputs)["logits"][:, -1], reference_logits(tiny_llama, IDS)[[11, 4]]
    )


def test_refusals(qpc, tmp_path):
    session = without_caches(qpc())
    with refused(ValueError, r"passed.*\[1, 5\].*allowed.*\[1, 8\].*\[1, 1\]"):
        session.run(step(IDS[:5], width=5))
    with refused(ValueError, "count up by one"):
        session.run({"input_ids": [IDS[:8]], "position_ids": [[0] * 8]})
    with refused(ValueError, "position_ids"):
        session.run(step(IDS[:1], start=CONTEXT, width=1))
    session.set_buffers({"logits": np.zeros((2, 1, 300), np.float32)})
    with refused(ValueError, r"\[2, 1, 300\]"):
        session.run(step(IDS[:8]))
    with refused(FileNotFoundError, "no compiled package"):
        QAICInferenceSession(tmp_path)


def test_activation(qpc):
    session = QAICInferenceSession(qpc(), activate=False)
    with refused(Exception, "not active"):
        session.run(step(IDS[:8]))
    session.activate()
    assert len(session.run(step(IDS[:8]))) == 5
    session.close()
    with refused(Exception, "closed"):
        session.run(step(IDS[:8]))


def test_a_sliding_window_by_hand(tmp_path):
    folder = tiny_checkpoint(tmp_path, "mistral", sliding_window=6, max_position_embeddings=256)
    (precision := tmp_path / "io.yaml").write_text("- IOName: past_key.0\n  Precision: float32\n")
    sizes = {"batch_size": 2, "prompt_len": CHUNK, "ctx_len": 256, "mxfp6": False}
    _, onnx = QEfficient.export(str(folder))
    path = QEfficient.compile(onnx, tmp_path / "q", 1, custom_io_file_path=precision, **sizes)
    session, rows = (
        QAICInferenceSession(path),
        np.random.default_rng(0).integers(200, size=(2, 201)),
    )
    for start in range(0, 200, CHUNK):
        outputs = session.run(step(*rows[:, start : start + CHUNK].tolist(), start=start))
    caches = {name: outputs[f"{name}_RetainedState"] for name in CACHES}
    last = step(*rows[:, 200:].tolist(), start=200, width=1)
    for logits in (session.run(last), QAICInferenceSession(path).run(last | caches)):
        for row, got in zip(rows.tolist(), logits["logits"], strict=True):
            assert_logits_match(got, reference_logits(folder, row)[-1:])
    with refused(ValueError, "sliding window past position 8"):
        session.run(step([1], [1], start=8, width=1))


def test_recurrent_state_goes_on_but_never_back(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "lfm2")
    _, onnx = QEfficient.export(str(folder))
    sizes = {"prompt_len": CHUNK, "ctx_len": CONTEXT, "mxfp6": False}
    session = QAICInferenceSession(QEfficient.compile(onnx, tmp_path / "q", 1, **sizes))
    for _ in range(2):
        session.run(step(IDS[:8]))
        logits = session.run(step(IDS[8:9], start=8, width=1))["logits"]
        assert_logits_match(logits[0], reference_logits(folder, IDS[:9])[-1:])
    with refused(ValueError, "from position 9 or begin at 0, but not at 8"):
        session.run(step(IDS[8:9], start=8, width=1))
    with refused(UnsupportedError, "recurrent state"):
        QEfficient.compile(onnx, tmp_path / "k", 1, num_speculative_tokens=2, **sizes)
    with refused(UnsupportedError, "Convolve, which the qaic target lacks"):
        QEfficient.compile(onnx, tmp_path / "c", 1, target="qaic", **sizes)
