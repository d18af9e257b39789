"""A speculation target, driven by a hand-written loop over two sessions."""

import json

import numpy as np
import pytest

from QEfficient import QEFFAutoModelForCausalLM
from QEfficient.generation.cloud_infer import QAICInferenceSession
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import assert_logits_match, reference_greedy, reference_logits
from tests.support.qaic import stand_in_sdk
from tests.support.qefficient import CHUNK, CONTEXT, PROMPTS, assert_generated, refused

TARGET = {"speculative_model_type": "target"}
SIZES = {"prefill_seq_len": CHUNK, "ctx_len": CONTEXT, "num_cores": 1}
load = QEFFAutoModelForCausalLM.from_pretrained


@pytest.fixture(params=["cpu", "onnxruntime", "qaic"])
def target(request, monkeypatch, tmp_path):
    monkeypatch.setenv("QILN_TARGET", request.param)
    with stand_in_sdk(tmp_path):
        yield request.param


def opened(model, **options):
    session = QAICInferenceSession(model.compile(**SIZES, **options))
    session.skip_buffers([name for name in session.binding_index_map if name.startswith("past_")])
    return session


def score(session, rows, starts, width, keep, slots):
    """Absent tokens have id and position -1."""
    tokens = np.array([[*row, *[-1] * (width - len(row))] for row in rows])
    inputs = {
        "input_ids": tokens,
        "position_ids": np.where(tokens < 0, -1, np.c_[starts] + np.arange(width)),
        "batch_index": np.c_[slots],
        "num_logits_to_keep": np.zeros((keep, 1), np.int64),
    }
    session.set_buffers({"logits": np.zeros((len(rows), keep, 300), np.float32)})
    return session.run(inputs)["logits"]


@pytest.mark.parametrize("rows", [1, 2], ids=["plain", "continuous"])
def test_a_draft_loop_gives_the_greedy_text(target, rows, tiny_llama, tokenizer, expected, capsys):
    batching, slots = {"full_batch_size": rows if rows > 1 else None}, list(range(rows))
    model = load(tiny_llama, rows > 1, TARGET)
    judge = opened(model, num_speculative_tokens=[3, 0, 1], **batching)
    drafter = opened(load(tiny_llama, rows > 1), **batching)
    assert model.is_tlm and "num_logits_to_keep" in judge.input_names
    widths = [shapes[0][1] for shapes in judge.allowed_shapes]
    assert widths == [[1, CHUNK], [rows, 1], [rows, 2], [rows, 4]]
    prompts = [tokenizer.encode(text) for text in PROMPTS[1 : 1 + rows]]
    texts = [list(ids) for ids in prompts]
    for slot, ids in enumerate(texts):
        for start in range(0, len(ids), CHUNK):
            chunk = [ids[start : start + CHUNK]], [start], CHUNK, 1, [slot]
            _, logits = score(drafter, *chunk), score(judge, *chunk)
        ids.append(int(logits.argmax()))

    random, accepted = np.random.default_rng(0), set()
    while min(map(len, texts)) < CONTEXT:  # so the last drafts lie beyond the context
        k, starts = random.choice([0, 1, 3, 3]), np.array([len(ids) - 1 for ids in texts])
        guesses = [ids[-1:] for ids in texts]
        for n in range(k + 1):
            best = score(drafter, [row[-1:] for row in guesses], starts + n, 1, 1, slots).argmax(2)
            wrong = random.random(best.shape) < 0.25
            guesses = np.c_[guesses, (best + wrong) % 300].tolist()
        guesses = [row[: k + 1 - (k > 0 and random.random() < 0.3)] for row in guesses]
        verdicts = score(judge, guesses, starts, k + 1, k + 1, slots).argmax(2)
        for ids, row, verdict in zip(texts, guesses, verdicts, strict=True):
            good = int(np.cumprod(row[1:] == verdict[: len(row) - 1]).sum())
            accepted.add((good > 0, good < len(row) - 1))
            ids += verdict[: good + 1].tolist()
    assert {(True, False), (False, True)} <= accepted
    for prompt, ids in zip(prompts, texts, strict=True):
        wanted = reference_greedy(tiny_llama, prompt, CONTEXT - len(prompt))
        assert ids[len(prompt) : CONTEXT] == wanted
    assert capsys.readouterr().err.count("no tensor 'num_logits_to_keep'") == 1
    assert_generated(model.generate(tokenizer, PROMPTS), expected(PROMPTS))


def test_the_number_of_logits_tells_decode_from_a_prefill_as_wide(
    target, tiny_llama, tokenizer, expected
):
    model, ids = load(tiny_llama, qaic_config=TARGET), list(range(5, 21))
    session, wanted = (
        opened(model, num_speculative_tokens=CHUNK - 1),
        reference_logits(tiny_llama, ids),
    )
    assert_logits_match(score(session, [ids[:6]], [0], CHUNK, 1, [0])[0], wanted[5:6])
    assert_logits_match(score(session, [ids[6:9]], [6], CHUNK, CHUNK, [0])[0, :3], wanted[6:9])
    stale = {"input_ids": [ids[8:]], "position_ids": [[*range(8, 15), 2]]}
    assert_logits_match(session.run(stale)["logits"][0], wanted[8:])
    assert_generated(model.generate(tokenizer, PROMPTS), expected(PROMPTS))


def test_what_a_target_refuses_and_another_model_ignores(tiny_llama, tmp_path, capsys):
    with refused(NotImplementedError, "turbo"):
        load(tiny_llama, qaic_config={"speculative_model_type": "turbo"})
    with refused(ValueError, "must be 'target'"):
        load(tiny_llama, qaic_config={"speculative_model_type": "draft"})
    model = load(tiny_llama, qaic_config=TARGET)
    with refused(TypeError, "num_speculative_tokens"):
        model.compile(**SIZES)
    with refused(ValueError, "prefill_seq_len of 9"):
        model.compile(num_speculative_tokens=[1, CHUNK], **SIZES)
    plain = opened(load(tiny_llama), num_speculative_tokens=3)
    assert plain.allowed_shapes[1][0] == (8, [1, 1])
    assert "num_speculative_tokens has no effect" in capsys.readouterr().err
    folder = tiny_checkpoint(tmp_path, speculative_config={"num_speculative_tokens": 2})
    path = load(folder, qaic_config=TARGET).compile(num_speculative_tokens=5, **SIZES)
    _, decode = json.loads((path.parent / "specializations.json").read_text())["specializations"]
    assert decode["seq_len"] == decode["num_logits_to_keep"] == "3"
