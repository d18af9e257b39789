"""`include_sampler`, against transformers' logits processors."""

import functools

import numpy as np
import pytest
import torch
import transformers

from QEfficient import QEFFAutoModelForCausalLM
from QEfficient.generation.text_generation_inference import TextGeneration
from tests.support.checkpoints import EOS
from tests.support.oracle import model_logits, reference_model
from tests.support.qefficient import CONTEXT, PROMPTS, assert_generated, refused

RANKS, VOCABULARY, LENGTH = 40, 300, 8
ALL = {"include_sampler": True, "return_pdfs": True, "include_guided_decoding": True}


@pytest.fixture(scope="module")
def compiled(tiny_llama, float32_kv):
    @functools.cache
    def build(**sizes):
        model = QEFFAutoModelForCausalLM.from_pretrained(
            tiny_llama, "full_batch_size" in sizes, {**ALL, "max_top_k_ids": RANKS}
        )
        sizes = {"prefill_seq_len": 8, "num_devices": 0, **sizes}
        model.compile(ctx_len=CONTEXT, num_cores=1, **sizes)
        return model

    return build


def parameters(**changes):
    random = np.random.default_rng(1)
    columns = {
        "repetition_penalties": [1.9, 0.5],
        "presence_penalties": [0.8, 3.0],
        "temperatures": [0.7, 2.0],
        "top_ks": [25, 500],
        "top_ps": [0.99, 0.8],
        "min_ps": [0.1, 0.0],
    }
    return {
        **{name: np.array(x).reshape(2, 1) for name, x in (columns | changes).items()},
        "random_numbers": random.uniform(size=(2, RANKS)).astype(np.float32),
        "token_bitmasks": random.uniform(size=(2, VOCABULARY)) < 0.7,
    }


def reference(folder, prompt, params, slot):
    """The tokens, and the distribution of the first."""
    model, own, tokens, pdfs = (
        reference_model(folder),
        {k: v[slot] for k, v in params.items()},
        [],
        [],
    )
    while len(tokens) < LENGTH and EOS not in tokens:
        ids = torch.tensor([prompt + tokens])
        scores = torch.tensor(model_logits(model, prompt + tokens)[-1:])
        penalty = float(own["repetition_penalties"][0])
        scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(ids, scores)
        scores[0, list(set(tokens))] -= own["presence_penalties"][0]
        scores[0, torch.tensor(~own["token_bitmasks"])] = -torch.inf
        for warper in (
            transformers.TemperatureLogitsWarper(float(own["temperatures"][0])),
            transformers.TopKLogitsWarper(min(int(own["top_ks"][0]), RANKS)),
            transformers.TopPLogitsWarper(own["top_ps"][0]),
            transformers.MinPLogitsWarper(own["min_ps"][0]),
        ):
            scores = warper(ids, scores)
        pdfs.append(scores[0].softmax(0).numpy())
        ascending = scores[0].argsort().numpy()[-RANKS:]
        noisy = scores[0].numpy()[ascending] - np.log(-np.log(own["random_numbers"]))
        tokens.append(int(ascending[noisy.argmax()]))
    return tokens, pdfs[0]


@pytest.mark.parametrize(
    "sizes", [{"batch_size": 2}, {"full_batch_size": 2}, {"batch_size": 2, "prefill_seq_len": 1}]
)
def test_each_slot_samples_by_its_own_row(compiled, tiny_llama, tokenizer, expected, sizes, capsys):
    params = parameters()
    params["token_bitmasks"][:, EOS] = False  # so the prompts take the slots in turn
    info = compiled(**sizes).generate(
        tokenizer, PROMPTS, generation_len=LENGTH, sampling_params=params, **ALL
    )
    ids = map(tokenizer.encode, PROMPTS)
    wanted = [reference(tiny_llama, each, params, n % 2)[0] for n, each in enumerate(ids)]
    assert_generated(info, wanted)
    assert wanted != expected(PROMPTS, LENGTH)
    printed = capsys.readouterr().out
    assert all(f"Completion :{text}\n" in printed for text in np.hstack(info.generated_texts))


def test_no_temperature_is_greedy_and_a_stop_token_ends_a_row(compiled, tokenizer, expected):
    params = parameters(temperatures=[0, 0], repetition_penalties=[1, 1], presence_penalties=[0, 0])
    params["token_bitmasks"][:] = [[True] * VOCABULARY, np.arange(VOCABULARY) == EOS]
    info = compiled(full_batch_size=2).generate(
        tokenizer, PROMPTS, stream=False, sampling_params=params, **ALL
    )
    assert_generated(info, expected(PROMPTS[:1]) + [[EOS]] * 4)


def test_stepping_by_hand_and_streaming(compiled, tiny_llama, tokenizer):
    params, path = parameters(), compiled(batch_size=2).qpc_path
    generator = TextGeneration(tokenizer, path, sampling_params=params, **ALL)
    outputs, _, _ = generator.run_prefill(PROMPTS[1:3], LENGTH)
    generator.run_decode(generator.prepare_decode_inputs(), LENGTH)
    for slot, prompt in enumerate(PROMPTS[1:3]):
        tokens, pdf = reference(tiny_llama, tokenizer.encode(prompt), params, slot)
        assert generator.generated_ids[slot, : len(tokens)].tolist() == tokens
        np.testing.assert_allclose(outputs["probs"][slot, 0], pdf, atol=1e-5)
    pieces = zip(*generator.generate_stream_tokens(PROMPTS[1:3], LENGTH), strict=True)
    paused = generator.generate_stream_tokens(PROMPTS[1:3], LENGTH)
    next(paused)
    with refused(ValueError, "has overwritten"):
        generator.run_decode(generator.prepare_decode_inputs(), LENGTH + 1)
    assert [list(map("".join, pieces))] == generator.generate(PROMPTS[1:3], LENGTH).generated_texts
    with refused(ValueError, "while this stream was paused"):
        next(paused)


def test_refusals(compiled, tokenizer, tiny_llama):
    model, good = compiled(batch_size=2), parameters()
    for params, match in (
        (None, "it has nothing"),
        (good | {"frequency_penalties": 1}, "frequency_penalties"),
        (good | {"top_ps": [[1.0]]}, r"shape \[2, 1\]"),
        (parameters(min_ps=[np.nan, 0]), "min_ps holds NaN"),
        (good | {"token_bitmasks": np.zeros((2, VOCABULARY))}, "allows no token"),
    ):
        with refused(ValueError, match):
            model.generate(tokenizer, PROMPTS, include_sampler=True, sampling_params=params)
    with refused(ValueError, "pass include_sampler"):
        model.generate(tokenizer, PROMPTS)
    target = QEFFAutoModelForCausalLM.from_pretrained(tiny_llama, qaic_config=ALL, is_tlm=True)
    with refused(NotImplementedError, "speculation target"):
        target.compile(num_speculative_tokens=2)
