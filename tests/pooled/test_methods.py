"""`embed`, `rerank` and `classify`: their settings, their adapters and their refusals."""

import json
import shutil

import numpy as np
import pytest

from qiln import LLM
from qiln.engine.requests.intake import PromptTooLong
from qiln.errors import AdapterError, CheckpointError, RequestError, UnsupportedError
from qiln.llm import pooled
from tests.support.checkpoints import randomised
from tests.support.encoders import (
    PAIRS,
    TEXTS,
    assert_close,
    edit_json,
    reference_scores,
    scores,
    tiny_pooled,
)

EXACT = {"weights": "exact", "kv": "float32", "threads": 1}
LONG = "the cat ran to a dog. " * 20


@pytest.fixture(scope="module")
def llm(embedder):
    with LLM(embedder[0], **EXACT) as opened:
        yield opened


@pytest.mark.parametrize("settings", [{}, {"prompt_name": "document"}, {"prompt": "to see: "}])
def test_a_folder_means_what_it_says(llm, embedder, settings):
    assert_close(llm.embed(TEXTS, **settings), embedder[1].encode(TEXTS, **settings))


def test_older_settings_and_a_default_prompt(embedder, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(embedder[0], tmp_path / "older")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length":20,"do_lower_case":true}')
    old = {"word_embedding_dimension": 32, "pooling_mode_max_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(old))
    edit_json(folder / "tokenizer.json", normalizer=None)
    shared = folder / "config_sentence_transformers.json"
    edit_json(shared, default_prompt_name="query", truncate_dim=10)
    with LLM(folder, **EXACT) as llm:
        assert llm.ctx_len == 20
        want = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
        assert_close(llm.embed(TEXTS, truncate=True), want)


def test_dimensions_are_normalised_again(llm, embedder):
    want = embedder[1].encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
    assert_close(llm.embed(TEXTS, dimensions=7), want)


def test_overlong_input_is_refused_before_anything_runs(llm, embedder):
    before = llm.stats().steps
    with pytest.raises(PromptTooLong, match=r"texts\[1\].*takes 66 tokens.*truncate"):
        llm.embed(["a", LONG])
    assert llm.stats().steps == before
    assert_close(llm.embed(["a", LONG], truncate=True), embedder[1].encode(["a", LONG]))


def test_rerank_gives_raw_scores_and_cuts_the_longer_text(reranker):
    import torch
    from sentence_transformers import CrossEncoder

    oracle = CrossEncoder(str(reranker), device="cpu", activation_fn=torch.nn.Identity())
    documents = [*TEXTS, LONG]
    with LLM(reranker, **EXACT) as llm:
        got = llm.rerank(TEXTS[1], documents, truncate=True)
        assert llm.rerank("a", []).shape == (0,)
    assert_close(got, oracle.predict([(TEXTS[1], each) for each in documents]))


def test_the_default_is_8_bit_and_the_same_in_any_batch(embedder, monkeypatch):
    monkeypatch.setattr(pooled.PooledJob, "block", 3)
    monkeypatch.setattr(pooled, "_KEPT_BLOCKS", 2)
    with LLM(embedder[0], threads=2) as llm, LLM(embedder[0], max_batch=1, threads=1) as alone:
        assert llm.options.weights == "q8"
        each = np.concatenate([alone.embed(text) for text in TEXTS])
        assert np.array_equal(llm.embed(TEXTS * 5), np.tile(each, (5, 1)))


@pytest.mark.parametrize(
    ("texts", "settings", "named"),
    [
        (["a", None], {}, r"texts\[1\]: expected a text"),
        (["a", "\ud800"], {}, r"texts\[1\].*Unicode"),
        (PAIRS, {}, "single texts"),
        ([[5, 10**6]], {}, "token id"),
        ([[]], {}, "empty"),
        (TEXTS, {"prompt_name": "other"}, "it has document, query"),
        (TEXTS, {"dimensions": 25}, "dimensions"),
        (TEXTS, {"truncate": "yes"}, "truncate"),
    ],
)
def test_bad_input_is_named(llm, texts, settings, named):
    with pytest.raises(RequestError, match=named):
        llm.embed(texts, **settings)


def test_a_wrong_method_names_the_right_one(llm, classifier, tiny_llama):
    for call in (llm.generate, llm.classify, lambda a: llm.chat([{"role": "user", "content": a}])):
        with pytest.raises(UnsupportedError, match=r"use embed($|, or name the labels)"):
            call("a")
    with LLM(classifier, **EXACT) as other, pytest.raises(UnsupportedError, match="use classify"):
        other.rerank("a", TEXTS)
    with LLM(tiny_llama) as other, pytest.raises(UnsupportedError, match="use generate or chat"):
        other.embed("a")


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "cls and mean"),
        ("modules.json", [{"type": "own.Transformer", "path": ""}], "own.Transformer"),
        ("modules.json", [{"type": "Transformer", "path": "../other"}], "must list modules"),
        ("2_Dense/config.json", {"out_features": 40, "activation_function": "own.f"}, "own.f"),
    ],
)
def test_other_modules_are_refused_by_name(embedder, tmp_path, file, content, named):
    folder = shutil.copytree(embedder[0], tmp_path / "changed")
    (folder / file).write_text(json.dumps(content))
    with pytest.raises((UnsupportedError, CheckpointError), match=named):
        LLM(folder)


def classifying_adapter(base, folder, labels, targets):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    config = LoraConfig(r=4, target_modules=targets, task_type="SEQ_CLS")
    randomised(get_peft_model(model, config), labels).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "task", "targets"),
    [
        ("bert", "", ["query", "value"]),
        ("roberta", "ForMaskedLM", ["query"]),
        ("distilbert", "ForMaskedLM", ["q_lin"]),
        ("llama", "ForCausalLM", ["q_proj"]),
    ],
)
def test_classifiers_share_a_base_and_a_batch(family, task, targets, tmp_path):
    base = tiny_pooled(tmp_path / "base", family, task)
    sizes = {"two": 2, "forty": 40}
    folders = {k: classifying_adapter(base, tmp_path / k, n, targets) for k, n in sizes.items()}
    (folders["two"] / "config.json").write_text('{"id2label": {"0": "no", "1": "yes"}}')
    with LLM(base, adapters=folders, **EXACT) as llm:
        got = llm.classify([text for text in TEXTS for _ in sizes], [*sizes] * len(TEXTS))
        with pytest.raises(
            (RequestError, UnsupportedError), match=r"no classifier|cannot classify"
        ):
            llm.classify(TEXTS)
    for first, (name, count) in enumerate(sizes.items()):
        want = reference_scores(base, TEXTS, folders[name], num_labels=count)
        assert_close(scores(got[first::2]), want)
    assert (got[0].labels, got[1].labels[39]) == (("no", "yes"), "LABEL_39")


def test_an_embedder_takes_an_adapter_of_the_bare_model(bare, llm, embedder, tmp_path):
    from peft import LoraConfig, get_peft_model
    from sentence_transformers import SentenceTransformer

    oracle = SentenceTransformer(str(embedder[0]), device="cpu")
    config = LoraConfig(r=4, target_modules=["key", "output.dense"], init_lora_weights=False)
    get_peft_model(oracle[0].auto_model, config).save_pretrained(tmp_path / "tuned")
    llm.load_adapter("tuned", tmp_path / "tuned")
    assert_close(llm.embed(TEXTS, "tuned"), oracle.encode(TEXTS))
    assert not np.allclose(llm.embed(TEXTS), oracle.encode(TEXTS), atol=1e-2)
    with pytest.raises(AdapterError, match="labels"):
        llm.load_adapter("head", classifying_adapter(bare, tmp_path / "head", 2, ["query"]))
