"""One server for an embedder, a reranker and a classifier."""

import numpy as np
import openai
import pytest

from qiln.cli import main
from tests.support.encoders import PAIRS, TEXTS, assert_close, reference_scores
from tests.support.serving import server_process


@pytest.fixture(scope="module")
def server(tiny_llama, embedder, classifier, reranker, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    models = tiny_llama, embedder[0], reranker, classifier
    flags = ["--weights", "exact", "--kv", "float16", "--prefill-chunk", 16, "--kv-memory", "64MB"]
    # The encoders can use none of these.
    flags += ["--ctx-len", 2048, "--prefix-cache-dir", log.parent, "--prefix-cache-size", "1MB"]
    with server_process(log, *models, *flags) as endpoint:
        yield endpoint


@pytest.mark.parametrize("encoding", [openai.omit, "float"])  # the client's own choice is base64
def test_the_openai_client_embeds(server, embedder, encoding):
    reply = server.client.embeddings.create(
        model=str(embedder[0]), input=TEXTS, dimensions=9, encoding_format=encoding
    )
    want = embedder[1].encode(TEXTS, truncate_dim=9, normalize_embeddings=True)
    assert_close(np.array([each.embedding for each in reply.data]), want)
    assert reply.usage.prompt_tokens == sum(map(len, embedder[1].tokenizer(TEXTS).input_ids))


def test_rerank_sorts_by_score(server, reranker):
    body = {"query": TEXTS[3], "documents": [*TEXTS[:3], {"text": TEXTS[3]}], "top_n": 3}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    want = reference_scores(reranker, PAIRS)[:, 0]
    best = np.argsort(-want)[:3]
    assert [each["document"]["text"] for each in results] == [TEXTS[n] for n in best]
    got = np.array([each["relevance_score"] for each in results])
    assert_close(got, 1 / (1 + np.exp(-want[best])))


def test_rerank_takes_other_servers_fields(server, reranker):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    query, texts = TEXTS[3], [text * 9 for text in TEXTS[:3]]
    tokenizer = AutoTokenizer.from_pretrained(reranker)
    model = AutoModelForSequenceClassification.from_pretrained(reranker)

    def want(**cut):
        with torch.no_grad():
            pairs = (tokenizer(query, text, return_tensors="pt", **cut) for text in texts)
            return np.array([model(**pair).logits.item() for pair in pairs])

    def got(**fields):
        body = {"query": query, "raw_scores": True, **fields}
        results = server.http.post("/rerank", json=body).json()
        name, results = (
            ("score", results) if "texts" in body else ("relevance_score", results["results"])
        )
        return np.array([each[name] for each in sorted(results, key=lambda each: each["index"])])

    assert_close(
        got(documents=texts, truncate_prompt_tokens=12), want(truncation=True, max_length=12)
    )
    assert_close(got(texts=texts, truncate=True), want(truncation=True, max_length=66))
    room = len(tokenizer(query, "a").input_ids) - 1 + 3
    assert_close(
        got(documents=texts, max_tokens_per_doc=3), want(truncation="only_second", max_length=room)
    )


def test_classify_names_labels(server, classifier):
    data = server.http.post("/classify", json={"input": PAIRS}).json()["data"]
    want = np.exp(reference_scores(classifier, PAIRS))
    assert_close(np.array([each["probs"] for each in data]), want / want.sum(1, keepdims=True))
    assert [each["label"] for each in data] == [
        ("low", "middle", "high")[n] for n in want.argmax(1)
    ]


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/v1/embeddings", {"input": "a " * 99}, "context_length_exceeded"),
        ("/v1/embeddings", {"input": [[9, 10]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [9, 10]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": ["a"] * 2048, "prompt": " " * 4000}, "send fewer texts"),
        ("/v1/embeddings", {"input": []}, "from 1 to 2048"),
        ("/v1/embeddings", {"input": ["a", 1]}, "must be a text"),
        ("/v1/embeddings", {"input": "a", "model": "tiny-llama"}, "use generate"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "model": "embedder"}, "use embed"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, "use embed"),
    ],
)
def test_refusals(server, route, body, named):
    if "model" in body:  # a local model is named by its path
        listed = (each.id for each in server.client.models.list())
        body = {**body, "model": next(name for name in listed if name.endswith(body["model"]))}
    response = server.http.post(route, json=body)
    assert (response.status_code, named in response.text) == (400, True), response.text


def test_token_ids_are_embedded_on_request(server, embedder):
    body = {"input": embedder[1].tokenizer(TEXTS).input_ids, "allow_token_ids": True, "prompt": ""}
    data = server.http.post("/v1/embeddings", json=body).json()["data"]
    want = embedder[1].encode(TEXTS, prompt="")
    assert_close(np.array([each["embedding"] for each in data]), want)


def test_a_flag_applies_to_the_models_that_can_use_it(server, reranker, classifier, capsys):
    assert [model.max_model_len for model in server.client.models.list()] == [2048, 66, 66, 66]
    assert f"--prefix-cache-dir does not apply to {reranker}" in server.log.read_text()
    flags = ["--port", "0", "--weights", "exact", "--ctx-len", "2048"]
    assert main(["serve", str(reranker), str(classifier), *flags]) == 2
    assert "beyond the 66 positions" in capsys.readouterr().err
