"""Qwen 4's indexer and n-grams, where the tests of every family do not reach; and Muse Glimmer."""

import numpy as np
import pytest

from qiln import LLM, Sampling
from qiln.errors import CheckpointError
from tests.models.editing import edit_tensors
from tests.models.stepping import IDS, TARGETS, assert_matches_everywhere, open_model
from tests.support.checkpoints import BOS, EOS, tiny_checkpoint, tiny_model, tiny_multimodal
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    mean_kl,
    model_logits,
    reference_logits,
    reference_model,
)

# It crosses attention's ranges, and has n-grams start again after one separator and after two.
TEXT = [EOS, *np.random.default_rng(5).integers(0, BOS, 199).tolist()]
TEXT[9] = TEXT[15] = TEXT[16] = TEXT[140] = EOS
FAMILY = "qwen4_moe_text"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("qwen4"), FAMILY)


@pytest.fixture(scope="module")
def want(folder):
    return reference_logits(folder, TEXT)


@pytest.mark.parametrize("target", TARGETS)
def test_a_long_text_with_separators_matches(folder, want, target):
    with open_model(folder, target, ctx_len=256, prefill_chunk=50) as llm:
        count = len(TEXT) if target == "cpu" else 24
        assert_logits_match(llm.logits(TEXT[:count]), want[:count])


def test_the_default_kv_format_attends_to_the_chosen_groups_alone(folder, want):
    dense = model_logits(tiny_model(FAMILY, indexer_budget=256), TEXT)
    with open_model(folder, kv=None, ctx_len=256) as llm:
        assert mean_kl(want, llm.logits(TEXT)) < mean_kl(want, dense) / 20


def test_guessed_tokens_change_nothing(folder):
    prompt, greedy = TEXT[20:30] * 4, Sampling(max_tokens=60, temperature=0, ignore_eos=True)
    replies = []
    for speculate in (False, "lookup"):
        with open_model(folder, ctx_len=256, speculate=speculate) as llm:
            replies.append(llm.generate([prompt], greedy)[0].token_ids)
    assert replies[0] == replies[1]


def test_threads_and_chunks_change_no_bit(folder):
    runs = []
    for threads, chunk in ((1, 256), (3, 37)):
        with open_model(folder, kv=None, ctx_len=256, threads=threads, prefill_chunk=chunk) as llm:
            runs.append(llm.logits(TEXT))
    np.testing.assert_array_equal(*runs)


def test_a_model_in_memory_keeps_its_hashes(folder, want):
    with LLM(reference_model(folder), weights="exact", kv="float32", ctx_len=64) as llm:
        assert_logits_match(llm.logits(TEXT[:24]), want[:24])


def test_a_table_that_lacks_a_shard_is_refused(tmp_path):
    folder = tiny_checkpoint(tmp_path, FAMILY, tokenizer=False)
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if "shard_2" not in k})
    with pytest.raises(CheckpointError, match="do not fit its table"):
        open_model(folder)


def test_every_setting_of_muse_glimmer_matches(tmp_path):
    settings = {
        "attention_bias": True,
        "layer_rope_theta": [0, 7.0],
        "post_norm_eps": 0.1,
        "qk_scale_factor": 2.0,
        "output_multiplier": 1.5,
        "final_logit_softcapping": 4.0,
        "hidden_activation": "gelu",
    }
    plain = tiny_multimodal(tmp_path / "plain", "muse_glimmer", tokenizer=False)
    folder = tiny_multimodal(tmp_path / "set", "muse_glimmer", tokenizer=False, **settings)
    want = reference_logits(folder, IDS[:26])
    assert_logits_differ(want, reference_logits(plain, IDS[:26]))
    assert_matches_everywhere(folder, want)
