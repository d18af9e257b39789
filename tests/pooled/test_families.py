"""Every family against transformers and sentence-transformers, and every target against them."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import qiln
from qiln import LLM
from qiln.errors import RequestError, UnsupportedError
from qiln.models import ENCODERS, translate
from tests.support.encoders import (
    PAIRS,
    PIECES,
    TEXTS,
    assert_close,
    reference_scores,
    scores,
    sentence_folder,
    tiny_pooled,
    tokenised,
)
from tests.support.qaic import stand_in_sdk

EXACT = {"weights": "exact", "kv": "float32", "threads": 1}
POOLED_BY = dict.fromkeys(ENCODERS, "mean") | {"roberta": "cls", "distilbert": "max"}
DECODERS = [("qwen3", "lasttoken"), ("qwen3", "mean"), ("gemma3_text", "mean")]


@pytest.mark.parametrize(("family", "mode"), [*POOLED_BY.items(), *DECODERS])
def test_embeddings_match(family, mode, tmp_path):
    base = tiny_pooled(tmp_path / "base", family)
    want = sentence_folder(tmp_path / "model", base, mode).encode(TEXTS, batch_size=1)
    with LLM(tmp_path / "model", **EXACT) as llm:
        assert_close(llm.embed(TEXTS), want)


@pytest.mark.parametrize("family", [*ENCODERS, "qwen3", "gpt2"])
def test_classifiers_match(family, tmp_path):
    own = {"classifier_pooling": "mean"} if family == "modernbert" else {}
    own |= {"pad_token_id": 3} if family == "gpt2" else {}  # so its last token is passed over
    folder = tiny_pooled(tmp_path, family, "ForSequenceClassification", num_labels=3, **own)
    with LLM(folder, **EXACT) as llm:
        got = llm.classify([*TEXTS, *PAIRS])
    want = reference_scores(folder, [*TEXTS, *PAIRS])
    assert_close(scores(got), want)
    assert [each.label for each in got] == [f"LABEL_{n}" for n in want.argmax(1)]


def test_distances_beyond_the_last_bucket(tmp_path):
    base = tiny_pooled(tmp_path / "base", "mpnet", "ForMaskedLM", max_position_embeddings=202)
    text = [" ".join(TEXTS * 3)]
    want = sentence_folder(tmp_path / "model", base).encode(text)
    with LLM(base, **EXACT) as llm:  # bare, so pooled by the mean
        assert len(llm.tokenizer.encode(text[0])) > 140
        assert_close(llm.embed(text), want)


@pytest.mark.parametrize("target", ["onnxruntime", "torch", "qaic"])
def test_the_other_targets(target, embedder, classifier, tmp_path):
    folder, oracle = embedder
    base = tiny_pooled(tmp_path / "base", "mpnet")
    largest = sentence_folder(tmp_path / "max", base, "max").encode(TEXTS)
    options = {"target": target, "weights": "exact", "max_batch": 3}
    with stand_in_sdk(tmp_path / "sdk"):
        with LLM(folder, **options) as llm:
            want = oracle.encode(TEXTS, prompt_name="query")
            assert_close(llm.embed(TEXTS, prompt_name="query"), want)
        with LLM(tmp_path / "max", **options) as llm:
            assert_close(llm.embed(TEXTS), largest)
        with LLM(classifier, **options) as llm:
            assert_close(scores(llm.classify(PAIRS)), reference_scores(classifier, PAIRS))


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
def test_a_padding_token_in_a_text_takes_no_position(family, tmp_path):
    folder = tiny_pooled(tmp_path / "model", family, "ForSequenceClassification", num_labels=3)
    texts = [f"the {PIECES[1]} cat {PIECES[1]}{PIECES[1]} to", "the cat", f"{PIECES[1]} a"]
    inputs = {name: each.numpy() for name, each in tokenised(folder, texts).items()}
    assert (inputs["input_ids"][0] == 1).sum() == 3
    want = reference_scores(folder, texts)
    with stand_in_sdk(tmp_path / "sdk"):
        for target in ("cpu", "onnxruntime", "torch", "qaic"):
            with LLM(folder, target=target, weights="exact", max_batch=3) as llm:
                assert_close(scores(llm.classify(texts)), want)
    export = qiln.export(folder)
    assert_close(onnxruntime.InferenceSession(export).run(["logits"], inputs)[0], want)
    with LLM(export, **EXACT) as llm:
        assert_close(scores(llm.classify(texts)), want)


def test_an_older_package_refuses_a_padding_token():
    package = Path(__file__).parents[1] / "fixtures/format-2/mpnet/cpu-q8"
    with LLM(package) as llm, pytest.raises(RequestError, match="holds the padding token"):
        llm.classify([[2, 7, 1, 8, 3]])


def test_stock_onnx_runtime_takes_a_tokenizers_output(classifier):
    session = onnxruntime.InferenceSession(qiln.export(classifier))
    inputs = {name: each.numpy() for name, each in tokenised(classifier, PAIRS).items()}
    assert_close(session.run(["logits"], inputs)[0], reference_scores(classifier, PAIRS))


def test_a_vocabulary_without_tokenizer_json(classifier, tmp_path):
    folder = shutil.copytree(classifier, tmp_path / "old", ignore=shutil.ignore_patterns("token*"))
    (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    with LLM(folder, **EXACT) as llm:
        assert_close(scores(llm.classify(PAIRS)), reference_scores(folder, PAIRS))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"architectures": ["BertForQuestionAnswering"]}, "architectures"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "remote code"),
        ({"model_type": "nomic_bert", "moe_every_n_layers": 2}, "moe_every_n_layers"),
        ({"model_type": "lfm2", "pooling": "mean", "full_attn_idxs": [1]}, "last token"),
    ],
)
def test_other_maths_is_refused_by_name(config, named):
    with pytest.raises(UnsupportedError, match=named):
        translate({"model_type": "bert", **config})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
)
def test_real_weights(name):
    from sentence_transformers import SentenceTransformer

    from benchmarks.embeddings import mixed_texts

    texts = [
        *mixed_texts(12),
        "",
        "東京は日本の首都です。",
        "def f(x): return x ** 2",
        "1 2 3 " * 30,
    ]
    with LLM(name, **EXACT) as exact, LLM(name, threads=1) as default:
        if exact.info.pooling.labels:
            texts = [(texts[1], text) for text in texts] if "marco" in name else texts
            want = reference_scores(name, texts)
            got, rounded = (scores(llm.classify(texts)) for llm in (exact, default))
            assert np.abs(rounded - want).max() < 0.05 * np.abs(want).max()
        else:
            texts.append("a long text. " * 300)
            want = SentenceTransformer(name, device="cpu").encode(texts, batch_size=1)
            got, rounded = (llm.embed(texts, truncate=True) for llm in (exact, default))
            assert (rounded * want).sum(1).min() >= 0.999
    assert_close(got, want)
