"""Every family that sees, against transformers, with two oblong pictures and text after them."""

import numpy as np
import pytest

from qiln import LLM, Sampling
from qiln.errors import UnsupportedError
from qiln.models import WRAPPERS
from tests.models.stepping import open_model
from tests.support.oracle import assert_logits_differ, assert_logits_match, mean_kl
from tests.support.qaic import stand_in_sdk
from tests.vision.kits import (
    asking,
    every_kit,
    picture,
    reference_chat_logits,
    reference_reply,
    seeing_checkpoint,
)

WIDE, TALL = picture(150, 70), picture(60, 101)
MESSAGES = asking("Compare ", WIDE, " with ", TALL, ", and say which one is the brighter.")
SIZES = {"ctx_len": 512, "prefill_chunk": 96, "max_image_pixels": 256 * 256}
GREEDY = Sampling(max_tokens=6, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module", params=every_kit())
def folder(request, tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def want(folder):
    return reference_chat_logits(folder, MESSAGES)


def test_every_tower_has_a_kit():
    assert {name for name, each in WRAPPERS.items() if each.vision} == set(every_kit())


def test_logits_and_a_reply_match_and_follow_the_picture(folder, want):
    other = asking(
        "Compare ", picture(150, 70, seed=1), " with ", TALL, MESSAGES[0]["content"][-1]["text"]
    )
    with open_model(folder, **SIZES) as llm:
        assert_logits_match(llm.logits(MESSAGES), want)
        assert_logits_differ(llm.logits(other)[-20:], want[-20:])
        want = reference_reply(folder, MESSAGES, 6, banned=llm.info.pictures.placeholder)
        assert llm.chat(MESSAGES, GREEDY).token_ids == want


@pytest.mark.parametrize("target", ["onnxruntime", "torch", "qaic"])
def test_the_other_targets_reply_alike(folder, target, tmp_path):
    with open_model(folder, **SIZES) as llm:
        exact = llm.chat(MESSAGES, GREEDY)
        if target == "qaic" and llm.info.main.states:
            with pytest.raises(UnsupportedError, match="which the qaic target lacks"):
                open_model(folder, target, **SIZES)
            return
    with stand_in_sdk(tmp_path), open_model(folder, target, **SIZES) as llm:
        got = llm.chat(MESSAGES, GREEDY)
    assert got.token_ids == exact.token_ids
    np.testing.assert_allclose(_scores(got), _scores(exact), atol=2e-3)


def test_the_default_format_is_close_and_has_the_same_bits_in_any_company(folder, want):
    with LLM(folder, threads=1, prefix_cache=False, **SIZES) as llm:
        assert mean_kl(want[-20:], llm.logits(MESSAGES)[-20:]) < 0.03
        assert llm.package.details["accuracy"]["pictures"]["mean"] <= 0.02
        alone = llm.chat(MESSAGES, GREEDY)
    others = ["A text with no picture", asking(TALL, "What is it?")]
    with LLM(folder, threads=2, **SIZES | {"prefill_chunk": 83}) as llm:
        together = llm.generate([*others, MESSAGES], GREEDY)[-1]
        cached = llm.chat(MESSAGES, GREEDY)
        assert llm.stats().cached_tokens
    assert _scores(alone) == _scores(together) == _scores(cached)


def _scores(result):
    return result.logprobs
