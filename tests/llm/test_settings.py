"""Settings of a request, a model or an adapter that change how a reply is made."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest

from qiln import LLM, Sampling
from qiln.errors import OptionError, RequestError
from qiln.lora import Adapter
from tests.support.checkpoints import EOS, VOCAB, tiny_checkpoint
from tests.support.fake_runner import FakeRunner, noise, reciting

HI = [{"role": "user", "content": "hi"}]


def test_min_tokens_bans_stop_tokens_as_transformers_does(tiny_llama):
    import torch
    from transformers import AutoModelForCausalLM

    with LLM(tiny_llama, weights="exact", kv="float32", threads=1) as llm:
        free = llm.generate([[1, 2, 3]], Sampling(max_tokens=3, ignore_eos=True))[0].token_ids
        for least in (0, 2, 3):
            sampling = Sampling(max_tokens=8, min_tokens=least, stop_token_ids=free[2:])
            (result,) = llm.generate([[1, 2, 3]], sampling)
            want = AutoModelForCausalLM.from_pretrained(tiny_llama).generate(
                torch.tensor([[1, 2, 3]]),
                max_new_tokens=8,
                min_new_tokens=least,
                eos_token_id=[EOS, free[2]],
            )[0, 3:]
            ended = [] if result.stop_token is None else [result.stop_token]
            assert result.token_ids + ended == want.tolist()
            assert (result.token_ids == free[:2]) == (least < 3)


def test_min_tokens_puts_off_stop_strings_but_not_the_end_of_a_grammar(make_llm, tokenizer):
    line = [tokenizer.encode(letter, add_special=False)[0] for letter in "xa.b."]
    llm = make_llm(FakeRunner(reciting(line)), stop_ids=(EOS,))
    texts = [llm.generate([line[:1]], Sampling(stop=".", min_tokens=n))[0].text for n in (1, 2)]
    assert texts == ["a", "a.b"]
    assert llm.generate([line[:1]], Sampling(regex="ab?", min_tokens=9))[0].text == "ab"


def test_choice_i_has_the_seed_plus_i(make_llm):
    llm, sampling = make_llm(), Sampling(max_tokens=8, temperature=1, seed=5)
    choices = [each.result().token_ids for each in llm.submit_all([[1], [2]], sampling, n=2)]
    alone = llm.generate([[1], [1], [2], [2]], [sampling, replace(sampling, seed=6)] * 2)
    assert choices == [result.token_ids for result in alone] and choices[0] != choices[1]


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"do_sample": True, "top_k": 20}, {"temperature": 1, "top_k": 20}),
        ({"do_sample": True, "temperature": 0.6, "top_p": 7}, {"temperature": 0.6}),
        (
            {"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1},
            {"temperature": 0, "repetition_penalty": 1.1},
        ),
        ({}, {}),
    ],
)
def test_recommended_sampling_comes_from_the_generation_config(tmp_path, config, settings):
    (tiny_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    with LLM(tmp_path, weights="exact", threads=1) as llm:
        assert llm.recommended_settings == settings
        assert llm.recommended_sampling == Sampling(**settings)


def test_a_chat_template_can_be_replaced(make_llm, tokenizer, tmp_path):
    (tmp_path / "own.jinja").write_text(template := "Q: {{ messages[0].content }} A:")
    for given in (template, tmp_path / "own.jinja"):
        llm = make_llm(tokenizer=tokenizer, chat_template=given)
        assert tokenizer.decode(llm.check(HI)) == "Q: hi A:"
    assert "user: hi" in tokenizer.render_chat(HI)
    with pytest.raises(OptionError, match="needs a tokenizer"):
        make_llm(folder=tmp_path, chat_template=template)


def test_an_adapter_has_its_own_vocabulary_template_and_stops(make_llm, tokenizer, monkeypatch):
    def model(history, adapter):  # the last, added token is always the likeliest
        return np.append(noise(history, adapter), [0, 99])

    runner = FakeRunner(model)
    runner.width = VOCAB + 2
    llm, few = make_llm(runner), Sampling(max_tokens=3)
    own = {"tokenizer": tokenizer.with_template("{{ 'own' }}"), "stop_ids": (VOCAB + 1,)}
    adapters = {
        "wide": Adapter("wide", {}, vocab_size=VOCAB + 2, **own),
        "scores": Adapter("scores", {}, labels=2),
    }
    monkeypatch.setattr("qiln.llm.adapter_loading.read_adapter", lambda s, *_, **__: adapters[s])
    for name in adapters:
        llm.load_adapter(name, name)
    base, wide = llm.generate([[1], [VOCAB]], few, [None, "wide"])
    assert max(base.token_ids) < VOCAB and wide.stop_token == VOCAB + 1
    assert [llm.logits([1], name).shape[1] for name in (None, "wide")] == [VOCAB, VOCAB + 2]
    assert tokenizer.decode(llm.check(HI, few, "wide")) == "own"
    with pytest.raises(RequestError, match=f"token id {VOCAB}"):
        llm.generate([[VOCAB]], few)
    with pytest.raises(RequestError, match="use classify"):
        llm.generate([[1]], few, "scores")


def test_models_that_take_turns_step_only_in_their_turn(make_llm):
    turn, held = threading.Lock(), []

    def model(history, adapter):
        held.append(turn.locked())
        return noise(history, adapter)

    llm = make_llm(FakeRunner(model))
    llm.take_turns(turn)
    llm.generate([[1]], Sampling(max_tokens=3))
    assert held == [True] * 3 and not turn.locked()
