"""RoPE in each of its spellings, sliding windows, and ALiBi far into the context."""

import numpy as np
import pytest

from qiln import QilnError
from qiln.models import translate
from tests.models.editing import edit_config
from tests.models.stepping import (
    IDS,
    TARGETS,
    assert_matches_everywhere,
    assert_steps_match,
    open_model,
    stepped_logits,
)
from tests.support.checkpoints import tiny_checkpoint, tiny_config, tiny_model
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    model_logits,
    reference_logits,
)

WITH_QAIC = (*TARGETS, "qaic")  # which has tables of its own for positions
ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 3.0}


def longrope(pairs, **more):
    short, long = np.linspace(1, 1.5, pairs), np.linspace(1.5, 9, pairs)
    return {"short_factor": short.tolist(), "long_factor": long.tolist(), **more}


def parameters(**settings):
    return {"rope_parameters": {"rope_theta": 500.0, **settings}}


SPELLINGS = {
    "theta, old": ("llama", {"rope_theta": 100, "rope_scaling": None}),
    "linear, old": ("llama", {"rope_scaling": {"type": "linear", "factor": 3}}),
    "linear": ("mistral", parameters(**LINEAR)),
    "llama3, old": ("llama", {"rope_theta": 5e5, "rope_scaling": {**LLAMA3, **ORIGINAL}}),
    "llama3": ("llama", parameters(**LLAMA3, original_max_position_embeddings=64)),
    "yarn, old": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "yarn": ("qwen3", parameters(**YARN)),
    "longrope": ("llama", parameters(rope_type="longrope", **longrope(8), **ORIGINAL)),
    "longrope, old": ("phi3", {"rope_scaling": longrope(8, type="longrope"), **ORIGINAL}),
    "longrope as su, partial": (
        "phi3",
        {"rope_scaling": longrope(6, type="su"), "partial_rotary_factor": 0.75, **ORIGINAL},
    ),
    "partial, old": ("phi", {"partial_rotary_factor": 0.4}),
    "partial and linear": ("phi", parameters(**LINEAR, partial_rotary_factor=0.75)),
    "partial as rotary_pct": ("gpt_neox", {"rotary_pct": 1.0, "rotary_emb_base": 300}),
    "by layer, old": ("gemma3_text", {"rope_scaling": LINEAR, "rope_local_base_freq": 50}),
    "by layer": (
        "gemma3_text",
        {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 50}}},
    ),
}


def with_rope(folder, family, settings):
    tiny_checkpoint(folder, family, tokenizer=False)
    return edit_config(folder, "rope_parameters", "partial_rotary_factor", **settings)


@pytest.mark.parametrize(("family", "settings"), SPELLINGS.values(), ids=SPELLINGS)
def test_rope_matches_transformers(tmp_path, family, settings):
    folder = with_rope(tmp_path, family, settings)
    want = reference_logits(folder, IDS[:26])
    assert_logits_differ(model_logits(tiny_model(family), IDS[:26]), want)
    assert_matches_everywhere(folder, want)


@pytest.mark.parametrize(
    "settings",
    [
        {**LLAMA3, "original_max_position_embeddings": 8192},
        {**YARN, "original_max_position_embeddings": 32768},
        {**YARN, "beta_fast": 8, "beta_slow": 2, "original_max_position_embeddings": 4096},
        {**YARN, "truncate": False, "original_max_position_embeddings": 4096},
        {**YARN, "mscale": 0.7, "mscale_all_dim": 1.2},
        {**YARN, "attention_factor": 0.9},
        {**YARN, "factor": None},
        longrope(64, rope_type="longrope", factor=4.0, **ORIGINAL),
        longrope(64, rope_type="longrope", attention_factor=1.3, **ORIGINAL),
    ],
)
def test_frequencies_of_a_full_size_head_equal_those_of_transformers(settings):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    sizes = {"head_dim": 128, "max_position_embeddings": 131072}
    config = tiny_config(**sizes, rope_parameters={**settings, "rope_theta": 5e5})
    frequencies, scale = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, None)
    rope = translate(config.to_dict()).spec.layers[0].attention.rope
    np.testing.assert_allclose(rope.frequencies, frequencies, rtol=2e-6)
    assert rope.scale == pytest.approx(scale)


@pytest.mark.usefixtures("qaic_sdk")
def test_longrope_follows_the_context_limit_and_never_the_current_length(tmp_path):
    folder = with_rope(tmp_path, *SPELLINGS["longrope, old"])
    short, long = reference_logits(folder, IDS[:16]), reference_logits(folder, IDS[:17])[:16]
    assert_logits_differ(short, long)
    assert_matches_everywhere(folder, short, prompt=11, targets=WITH_QAIC, ctx_len=16)
    assert_matches_everywhere(folder, long, prompt=11, targets=WITH_QAIC, ctx_len=17)


def test_dynamic_rope_matches_within_the_trained_length_and_is_refused_beyond_it(tmp_path):
    dynamic = {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 32}
    folder = with_rope(tmp_path, "llama", dynamic)
    assert_matches_everywhere(folder, reference_logits(folder, IDS[:32]), ctx_len=32)
    for target in TARGETS:
        with pytest.raises(QilnError, match=r"33.*32|32.*33"):
            open_model(folder, target, ctx_len=33)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return tiny_checkpoint(folder, "mistral", tokenizer=False, sliding_window=8)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("chunk", [1, 4, 8, 16])
def test_a_window_matches_however_the_prompt_is_cut(windowed, target, chunk):
    want = reference_logits(windowed, IDS)
    with open_model(windowed, target, prefill_chunk=chunk) as llm:
        for prompt in (7, 8, 9, 30):
            assert_steps_match(llm, want[: prompt + 24], prompt=prompt, chunk=chunk)


@pytest.mark.parametrize("target", TARGETS)
def test_a_query_sees_exactly_its_window_of_keys(tmp_path, target):
    folder = tiny_checkpoint(tmp_path, "mistral", sliding_window=8, num_hidden_layers=1)

    def last_logits(changed=None):
        ids = [token + (position == changed) for position, token in enumerate(IDS[:20])]
        return stepped_logits(llm.runner, ids, prompt=20, chunk=8)[19]

    with open_model(folder, target) as llm:
        np.testing.assert_array_equal(last_logits(changed=11), last_logits())
        assert not np.array_equal(last_logits(changed=12), last_logits())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("falcon", {"alibi": True, "max_position_embeddings": 640}),
        ("falcon", {"alibi": True, "hidden_size": 96, "num_attention_heads": 12}),
        ("mpt", {"max_seq_len": 640}),
        ("mistral", {"sliding_window": 150, "max_position_embeddings": 640}),
    ],
)
@pytest.mark.usefixtures("qaic_sdk")
def test_positions_that_bfloat16_cannot_hold_still_match(tmp_path, family, settings):
    folder = tiny_checkpoint(tmp_path, family, tokenizer=False, **settings)
    ids = (IDS * 12)[:600]
    want = reference_logits(folder, ids)
    for target in WITH_QAIC:
        with open_model(folder, target, ctx_len=640, prefill_chunk=128) as llm:
            got = stepped_logits(llm.runner, ids, prompt=590, chunk=128)
        assert_logits_match(list(got.values()), want[list(got)])
