"""Rerankers score as sentence-transformers' CrossEncoder does, however they were saved."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling

from qiln import LLM
from qiln.errors import RequestError, UnsupportedError
from tests.support.checkpoints import VOCAB, tiny_checkpoint
from tests.support.encoders import TEXTS, assert_close, tiny_pooled
from tests.support.files import edit_json

EXACT = {"weights": "exact", "kv": "float32"}
QUERY, PAIRS = TEXTS[3], [(TEXTS[3], text) for text in TEXTS]
FLAT = (
    "{% for m in messages %}{% if m.role in ('system', 'query', 'document') %}"
    "<{{ m.role[0] }}>{{ m.content }}{% endif %}{% endfor %}</s>Fits{{ mark }}"
)
STRUCTURED = FLAT.replace("m.content", "m.content[0].text")


def causal(folder, family="qwen3", template=FLAT, **config):
    from tokenizers import Tokenizer

    tiny_checkpoint(folder, family, vocab_size=VOCAB + 2, **config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def saved(folder, modules, **settings):
    CrossEncoder(modules=modules, device="cpu", **settings).save(
        str(folder), create_model_card=False
    )
    return folder


def raw_scores(folder, **settings):
    eager = {"attn_implementation": "eager"}
    model = CrossEncoder(str(folder), device="cpu", model_kwargs=eager)
    return model.predict(PAIRS, activation_fn=torch.nn.Identity(), batch_size=1, **settings)


@pytest.mark.parametrize(
    ("family", "tokens", "template"),
    [
        ("qwen3", (7, 9), FLAT),
        ("gemma2", (7, 9), STRUCTURED),  # a tied head with a soft cap
        ("phi", (7,), None),  # a head with a bias
        ("granite", (7, 9), FLAT),  # scaled logits
    ],
)
def test_a_logit_score(tmp_path, family, tokens, template):
    base = causal(tmp_path / "base", family, template)
    variables = {"processing_kwargs": {"chat_template": {"mark": "?"}}} if template else {}
    modules = [Transformer(str(base), transformer_task="text-generation", **variables)]
    prompts = {"prompts": {"web": "Search."}, "default_prompt_name": "web"}
    folder = saved(tmp_path / "model", [*modules, LogitScore(*tokens)], **prompts)
    with LLM(folder, **EXACT) as llm:
        assert_close(llm.rerank(QUERY, TEXTS), raw_scores(folder))
        assert_close(
            llm.rerank(QUERY, TEXTS, prompt="Be fair."), raw_scores(folder, prompt="Be fair.")
        )
    if family == "qwen3":
        want = raw_scores(folder)
        with LLM(folder) as llm:
            assert np.abs(llm.rerank(QUERY, TEXTS) - want).max() < 0.1 * np.abs(want).max()


def test_a_bare_language_model_answers_yes_or_no_and_keeps_its_templates_ending(tmp_path):
    folder = causal(tmp_path)
    whole = raw_scores(folder)
    edit_json(folder / "tokenizer_config.json", model_max_length=32)
    cut = raw_scores(folder)
    assert np.abs(whole - cut).max() > 0.01
    with LLM(folder, **EXACT) as llm:
        assert_close(llm.rerank(QUERY, TEXTS), whole)
        assert_close(llm.rerank(QUERY, TEXTS, truncate=True, longest=32), cut)
        with pytest.raises(RequestError, match="takes 32 tokens"):
            llm.rerank(QUERY, TEXTS, longest=32)
        with pytest.raises(RequestError, match="no room for a text"):
            llm.rerank(QUERY, TEXTS, truncate=True, longest=5)


def test_a_classifier_takes_its_pairs_through_its_template(tmp_path):
    folder = tiny_pooled(tmp_path, "qwen3", "ForSequenceClassification", num_labels=1)
    plain = raw_scores(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=FLAT.replace("'system', ", ""))
    want = raw_scores(folder)
    assert np.abs(plain - want).max() > 0.01
    with LLM(folder, **EXACT) as llm:
        assert_close(llm.rerank(QUERY, TEXTS), want)
        with pytest.raises(RequestError, match="no place for a prompt"):
            llm.rerank(QUERY, TEXTS, prompt="Be fair.")


def test_a_template_that_drops_the_document_is_refused(tmp_path):
    base = causal(tmp_path / "base", template=FLAT.replace(", 'document'", ""))
    modules = [Transformer(str(base), transformer_task="text-generation"), LogitScore(7, 9)]
    with (
        LLM(saved(tmp_path / "model", modules), **EXACT) as llm,
        pytest.raises(UnsupportedError, match="roles query and document"),
    ):
        llm.rerank(QUERY, TEXTS)


def test_a_head_of_dense_layers(bare, tmp_path):
    torch.manual_seed(0)
    norm = LayerNorm(32)
    torch.nn.init.normal_(norm.norm.weight), torch.nn.init.normal_(norm.norm.bias)
    head = Dense(32, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    dense = Dense(32, 32, bias=False, activation_function=torch.nn.GELU())
    folder = saved(tmp_path, [Transformer(str(bare)), Pooling(32, "cls"), dense, norm, head])
    with LLM(folder, weights="exact") as llm:
        assert_close(llm.rerank(QUERY, TEXTS), raw_scores(folder))
