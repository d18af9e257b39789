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


def divergence(model, weights, default="q6", **options):
    with LLM(model, weights=weights, **options) as llm:
        assert llm.options.weights == (weights or default)
        tokens = tuple(llm.tokenizer.encode(builtin_text())[:768])
        assert len(tokens) == 768
        return mean_kl(reference(model, tokens), llm.logits(list(tokens)))


@pytest.mark.parametrize(
    ("model", "weights", "bound"),
    [
        (GPT2, "mxfp6", 0.03),
        (GPT2, "int8", 0.006),
        (GPT2, "int4", 0.06),
        (GPT2, None, 0.0078),
        (SMOL, None, 0.007),
        pytest.param(SMOL, "q8", 0.002, marks=pytest.mark.slow),
        pytest.param(SMOL, "q5", 0.023, marks=pytest.mark.slow),
        pytest.param(SMOL, "q4", 0.075, marks=pytest.mark.slow),
        pytest.param(SMOL, "mxfp6", 0.03, marks=pytest.mark.slow),
        pytest.param(SMOL, "int8", 0.006, marks=pytest.mark.slow),
        pytest.param(SMOL, "int4", 0.11, marks=pytest.mark.slow),
    ],
)
def test_weight_formats_stay_within_their_bounds(model, weights, bound):
    assert divergence(model, weights=weights) <= bound


@pytest.mark.slow
def test_mxint8_kv_adds_little():
    narrow, wide = (divergence(SMOL, weights="int8", kv=kv) for kv in ("mxint8", "float16"))
    assert 0 < narrow - wide <= 0.002


@pytest.mark.slow
def test_a_real_model_with_sharper_attention_gets_more_bits(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    small = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(small)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight *= 2
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(small).save_pretrained(tmp_path)
    assert divergence(tmp_path, None, default="q8") <= 0.02
