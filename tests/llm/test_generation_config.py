"""What generation_config.json asks of every reply, against transformers' `generate`."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qiln
from qiln import LLM, Sampling
from qiln.errors import CheckpointError, UnsupportedError
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import BOS, EOS
from tests.support.files import edit_json
from tests.support.oracle import reference_greedy

EXACT = {"weights": "exact", "kv": "float32", "ctx_len": 96}
PROMPT, COUNT = [BOS, 40, 41, 42, 40, 41, 50], 24
GREEDY = Sampling(max_tokens=COUNT)


def generated(folder, prompt=PROMPT, **settings):
    model, ids = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([prompt])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=COUNT, **settings)
    return out[0, len(prompt) :].tolist()


def tokens(llm, prompt=PROMPT, sampling=GREEDY, adapter=None):
    (result,) = llm.generate([prompt], sampling, adapter)
    return result.token_ids + [result.stop_token] * (result.stop_token is not None)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture(scope="module")
def plain(tiny_llama):
    return reference_greedy(tiny_llama, PROMPT, COUNT)


# For each rule: its value and the settings under which it shows, from the tokens without it.
LOOPS = {"sequence_bias": [[[40], 30.0], [[41], 29.0], [[42], 28.0], [[50], 27.0]]}
RULES = {
    "suppress_tokens": lambda t: ([t[0], t[3], 10**6], {}),
    "begin_suppress_tokens": lambda t: ([t[0]], {}),
    "bad_words_ids": lambda t: ([t[1:4], [EOS]], {}),
    "sequence_bias": lambda t: ([[[t[1], 7], 5.0], [[t[1], 7], 50.0], [[t[0]], 0.5]], {}),
    "no_repeat_ngram_size": lambda t: (2, LOOPS),
    "encoder_no_repeat_ngram_size": lambda t: (1, LOOPS),
    "encoder_repetition_penalty": lambda t: (9.0, {}),
    "min_length": lambda t: (len(PROMPT) + 4, {"sequence_bias": [[[EOS], 99.0]]}),
    "min_new_tokens": lambda t: (3, {"sequence_bias": [[[EOS], 99.0]], "min_length": 20}),
    "exponential_decay_length_penalty": lambda t: ([2, 1.7], {}),
    "forced_bos_token_id": lambda t: (9, {"begin_suppress_tokens": list(range(100, 250))}),
}


@pytest.mark.parametrize("key", RULES)
def test_greedy_tokens_are_those_of_transformers(folder, plain, key):
    value, others = RULES[key](plain)
    prompt = PROMPT[:1] if key == "forced_bos_token_id" else PROMPT
    edit_json(folder / "generation_config.json", **others)
    without = generated(folder, prompt)
    edit_json(folder / "generation_config.json", **{key: value})
    want = generated(folder, prompt)
    assert want != without
    with LLM(folder, speculate="lookup", **EXACT) as llm:
        assert tokens(llm, prompt) == want


def test_biases_come_before_the_repetition_penalty(folder):
    edit_json(folder / "generation_config.json", **LOOPS, no_repeat_ngram_size=4)
    want = generated(folder, repetition_penalty=20.0)
    with LLM(folder, speculate="lookup", **EXACT) as llm:
        assert tokens(llm, sampling=Sampling(max_tokens=COUNT, repetition_penalty=20)) == want
        assert tokens(llm) == generated(folder) != want
        assert llm.stats().drafted_tokens


def test_rules_hold_at_every_way_in(folder, plain, tmp_path):
    edit_json(folder / "generation_config.json", suppress_tokens=plain[:2])
    want = generated(folder)
    export = qiln.export(folder, tmp_path / "export")
    package = qiln.compile(export, tmp_path / "package", **EXACT)
    for model in (export, package, AutoModelForCausalLM.from_pretrained(folder)):
        with LLM(model, **EXACT) as llm:
            assert tokens(llm) == want != plain
    with LLM(folder, config_overrides={"suppress_tokens": None}, **EXACT) as llm:
        assert tokens(llm) == plain and llm.info.token_rules is None


def test_an_old_checkpoint_has_them_in_its_config(folder, plain):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", bad_words_ids=[plain[:1]])
    with LLM(folder, **EXACT) as llm:
        assert tokens(llm) == generated(folder) != plain


def test_rules_hold_for_an_adapter_with_its_own_stops(folder, tmp_path):
    edit_json(folder / "generation_config.json", sequence_bias=[[[77], 99.0]])
    adapter = tiny_adapter(folder, tmp_path / "adapter")
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": 5}))
    with LLM(folder, adapters={"a": adapter}) as llm:
        assert tokens(llm, adapter="a") == [77] * COUNT


def test_stop_strings(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    biases = [[[a], 50.0], [[a, a, b], 99.0]]
    edit_json(folder / "generation_config.json", sequence_bias=biases, stop_strings="ab")
    with LLM(folder) as llm:
        assert tokens(llm) == generated(folder, tokenizer=tokenizer) == [a, a, b]
        assert llm.generate([PROMPT], Sampling(regex="aabab"))[0].text == "aabab"


def test_a_grammar_wins_where_the_rules_leave_it_no_token(folder):
    tilde = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("~")
    rules = {"suppress_tokens": [tilde], "no_repeat_ngram_size": 2, "min_new_tokens": 30}
    edit_json(folder / "generation_config.json", **rules)
    with LLM(folder) as llm:
        for seed in range(4):
            sampling = Sampling(regex="[~z]~{5}", temperature=2, seed=seed)
            assert llm.generate([PROMPT], sampling)[0].text == "z~~~~~"


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("guidance_scale", 1.5, UnsupportedError),
        ("force_words_ids", [[4]], UnsupportedError),
        ("suppress_tokens", "4", CheckpointError),
        ("bad_words_ids", [[]], CheckpointError),
        ("sequence_bias", [[[4], float("nan")]], CheckpointError),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(folder, key, value, error):
    edit_json(folder / "generation_config.json", **{key: value})
    with pytest.raises(error, match=f"generation_config.json.*{key}"):
        qiln.export(folder)


def test_a_way_of_searching_is_passed_over_with_a_notice(folder, capsys):
    edit_json(folder / "generation_config.json", num_beams=4, typical_p=1.0, guidance_scale=1.0)
    with LLM(folder) as llm:
        assert llm.info.token_rules is None
    assert "Beam search is not used" in capsys.readouterr().err
