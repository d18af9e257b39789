import math
import pickle
from collections import Counter

import numpy as np
import pytest

from qiln import Sampling
from qiln.engine.sampling.sampler import Sampler, score
from qiln.errors import RequestError
from tests.support.fake_runner import noise


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": math.nan},
        {"temperature": -1},
        {"temperature": "1"},
        {"temperature": 10**400},
        {"top_p": 1.5},
        {"top_k": -1},
        {"min_p": None},
        {"max_tokens": 2.5},
        {"max_tokens": True},
        {"seed": "1"},
        {"stop": [""]},
        {"stop": 3},
        {"stop": ["x"] * 65},
        {"stop_token_ids": 3},
        {"ignore_eos": "no"},
        {"repetition_penalty": 0},
        {"presence_penalty": math.inf},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: math.nan}},
        {"logit_bias": [1]},
        {"top_logprobs": 101},
        {"regex": "a", "json_schema": {}},
        {"min_tokens": 3, "max_tokens": 2},
        {"choices": "yes"},
        {"choices": []},
        {"choices": ["a"], "regex": "a"},
        {"reasoning_budget": -1},
    ],
    ids=lambda settings: str(settings)[:30],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(RequestError, match=next(iter(settings))):
        Sampling(**settings)


def test_a_misspelt_setting_gets_the_near_match():
    with pytest.raises(RequestError, match="did you mean temperature"):
        Sampling.parse({"temprature": 1})


def test_settings_are_copied_and_can_be_pickled():
    stops, bias = ["a"], {"7": 1}
    sampling = Sampling(stop=stops, logit_bias=bias)
    stops.clear(), bias.clear()
    assert pickle.loads(pickle.dumps(sampling)) == Sampling(stop="a", logit_bias={7: 1.0})


@pytest.mark.parametrize("cut", [{}, {"top_k": 3}, {"top_p": 0.8}, {"min_p": 0.2}])
def test_draws_follow_the_distribution_that_transformers_gives(cut):
    import torch
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = noise([1], None, vocab=12) / 2
    scores = torch.tensor(logits)[None] / 0.7
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in cut.items():
        scores = warpers[name](value)(None, scores)
    want = scores.softmax(-1)[0].numpy()
    sampler = Sampler(Sampling(temperature=0.7, seed=1, **cut), [])
    got = np.bincount([sampler.pick(logits, at) for at in range(10_000)], minlength=12) / 10_000
    assert np.abs(got - want).max() < 0.02 and not got[want == 0].any()


def test_penalties_and_bias_follow_their_definitions(make_llm):
    prompt, bias = list(range(40)), {50: 5.0, 51: 6.0, 3: 7.0, 60: -math.inf}
    settings = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}
    tokens = list(prompt)
    for _ in range(24):
        logits = noise(tokens, None)
        for token in set(tokens):
            logits[token] *= 1.3 if logits[token] < 0 else 1 / 1.3
        for token, times in Counter(tokens[40:]).items():
            logits[token] -= 0.4 + 0.2 * times
        logits[list(bias)] += list(bias.values())
        tokens.append(int(logits.argmax()))
    llm = make_llm()
    assert llm.generate([prompt], Sampling(logit_bias=bias, **settings))[0].token_ids == tokens[40:]
    for left_out in settings:
        fewer = Sampling(logit_bias=bias, **{k: v for k, v in settings.items() if k != left_out})
        assert llm.generate([prompt], fewer)[0].token_ids != tokens[40:], left_out


def test_a_seed_repeats_a_reply_and_no_seed_does_not(make_llm):
    seeds = [5, 5, -5, 2**70 + 6, None, None]
    samplings = [Sampling(temperature=1, max_tokens=20, seed=seed) for seed in seeds]
    replies = [tuple(result.token_ids) for result in make_llm().generate([[1]] * 6, samplings)]
    assert replies[0] == replies[1] and len(set(replies)) == 5


def test_logprobs_are_the_models_own(make_llm):
    prompt = list(range(20))
    settings = Sampling(
        max_tokens=5, temperature=2, logit_bias={9: 4}, top_logprobs=3, prompt_logprobs=2
    )
    llm = make_llm()
    llm.generate([prompt])  # a cached prefix must not hide the prompt's logits
    pieces = list(llm.stream(prompt, settings))
    result = pieces[-1].result
    tokens = prompt + result.token_ids
    rows = np.array([noise(tokens[:at], None) for at in range(1, 25)], np.float64)
    rows -= np.log(np.exp(rows).sum(-1, keepdims=True))
    assert result.prompt_logprobs[0] is None and result.prompt_top_logprobs[0] is None
    got = result.prompt_logprobs[1:] + result.logprobs
    assert got == pytest.approx(rows[np.arange(24), tokens[1:]], abs=1e-4)
    tops = result.prompt_top_logprobs[1:] + result.top_logprobs
    for row, top, count in zip(rows, tops, [2] * 19 + [3] * 5, strict=True):
        assert list(top) == list(np.argsort(-row)[:count])
        assert list(top.values()) == pytest.approx(row[list(top)], abs=1e-4)
    assert [value for piece in pieces for value in piece.logprobs] == result.logprobs
    assert [piece.prompt_logprobs for piece in pieces] == [result.prompt_logprobs] + [None] * 4


def test_a_prompt_can_be_scored_without_generating(make_llm):
    (result,) = make_llm().generate([[1] * 64], Sampling(max_tokens=0, prompt_logprobs=True))
    assert (result.token_ids, result.finish_reason) == ([], "length")
    assert len(result.prompt_logprobs) == 64 and result.logprobs is None


def test_more_alternatives_than_tokens_gives_them_all():
    assert list(score(np.array([1, 3, 2], np.float32), 0, 5)[1]) == [1, 2, 0]


def test_a_regex_constrains_the_reply(make_llm):
    samplings = [Sampling(regex="[0-9]{3}-(yes|no)", temperature=1, seed=n) for n in range(4)]
    for result in make_llm(speculate="lookup").generate(["123-yes 123-yes"] * 4, samplings):
        digits, word = result.text.split("-")
        assert len(digits) == 3 and digits.isdigit() and word in ("yes", "no")
        assert result.finish_reason == "stop"
