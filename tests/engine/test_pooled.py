"""Requests for a vector go through the same scheduler."""

import pytest

from qiln.engine.requests.pooled import PooledInput
from qiln.errors import OptionError, RequestError, UnsupportedError
from qiln.prompt import Prompt
from tests.support.fake_runner import FakeRunner, fake_llm, noise

POOLED = {"output": "pooled", "max_tokens": 64}


def vectors(llm, texts, **given):
    inputs = (PooledInput(Prompt(text), 8, **given) for text in texts)
    return [each.result().vector.tolist() for each in llm._requests.feed(inputs, llm)]


def test_whole_inputs_are_packed_and_never_cut(tmp_path):
    texts = [[n] * length for n, length in enumerate([30, 30, 30, 64, 1, 1, 1, 1, 1])]
    with fake_llm(tmp_path, FakeRunner(whole_inputs=True, page_count=0, **POOLED)) as llm:
        assert vectors(llm, texts) == [noise(text, None)[:8].tolist() for text in texts]
        assert llm.runner.steps == [[30, 30], [30], [64], [1] * 4, [1]]
        with pytest.raises(UnsupportedError, match="use embed"):
            llm.generate([[1]])


def test_a_decoders_inputs_are_chunked_and_share_prefixes(tmp_path):
    texts = [[*range(40), n] for n in range(3)]
    with fake_llm(tmp_path, FakeRunner(**{**POOLED, "max_tokens": 16})) as llm:
        assert vectors(llm, texts) == [noise(text, None)[:8].tolist() for text in texts]
        assert llm.stats().cached_tokens >= 64


def test_a_vector_that_is_not_finite_fails_its_own_request(tmp_path):
    with fake_llm(tmp_path, FakeRunner(overflows=9, whole_inputs=True, **POOLED)) as llm:
        bad, good = llm._requests.submit([PooledInput(Prompt([n]), 8) for n in (9, 1)], llm, [])
        with pytest.raises(RequestError, match="not finite"):
            bad.result()
        assert good.result().vector.tolist() == noise([1], None)[:8].tolist()


@pytest.mark.parametrize("option", [{"prefix_cache": True}, {"speculate": "lookup"}])
def test_an_encoder_refuses_options_for_generating(tmp_path, option):
    with pytest.raises(OptionError, match="generate text"):
        fake_llm(tmp_path, FakeRunner(whole_inputs=True, **POOLED), **option)
