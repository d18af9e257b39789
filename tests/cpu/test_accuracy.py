"""What the quantised formats cost on real models: mean KL from transformers in float32."""

import functools

import pytest

from qiln import LLM
from qiln.measure.quality import builtin_text
from tests.support.oracle import mean_kl, reference_logits

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"


@functools.lru_cache(maxsize=1)
def reference(model, tokens):
    return reference_logits(model, tokens)


def divergence(model, **options):
    with LLM(model, **options) as llm:
        tokens = tuple(llm.tokenizer.encode(builtin_text())[:768])
        assert len(tokens) == 768
        return mean_kl(reference(model, tokens), llm.logits(list(tokens)))


@pytest.mark.parametrize(
    ("model", "weights", "bound"),
    [
        (GPT2, "mxfp6", 0.03),
        (GPT2, "int8", 0.006),
        (GPT2, "q6", 0.0078),
        (SMOL, "q6", 0.007),
        pytest.param(SMOL, "q8", 0.002, marks=pytest.mark.slow),
        pytest.param(SMOL, "q5", 0.023, marks=pytest.mark.slow),
        pytest.param(SMOL, "q4", 0.075, marks=pytest.mark.slow),
        (SMOL, "mxfp6", 0.03),
        (SMOL, "int8", 0.006),
        (SMOL, "int4", 0.11),
    ],
)
def test_weight_formats_stay_within_their_bounds(model, weights, bound):
    assert divergence(model, weights=weights) <= bound


def test_mxint8_kv_adds_little():
    added = divergence(SMOL, weights="int8", kv="mxint8") - divergence(SMOL, weights="int8")
    assert 0 < added <= 0.002
