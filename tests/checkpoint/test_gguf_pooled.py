"""Embedders, rerankers and T5 from llama.cpp's converter, each with the tokenizer in its file."""

import io

import numpy as np
import pytest

from qiln import LLM, Sampling
from qiln.errors import UnsupportedError
from tests.fixtures.make_pooled_gguf_fixtures import POOLED, T5, T5_TEXT, T5_TOKENS
from tests.support.encoders import PAIRS, TEXTS, assert_close, scores
from tests.support.gguf_files import POOLED_ARCHIVE, archived, converted, read_parts, write_gguf


def recorded(name):
    return np.load(io.BytesIO(archived(POOLED_ARCHIVE)[f"{name}.npy"]))


@pytest.mark.parametrize("name", POOLED)
def test_a_converted_model_has_the_outputs_of_its_original(tmp_path, name):
    with LLM(converted(name, tmp_path, POOLED_ARCHIVE), weights="exact", kv="float32") as llm:
        if name.endswith("reranker"):
            got = llm.rerank(PAIRS[0][0], TEXTS)[:, None]
        else:
            got = scores(llm.classify(PAIRS)) if name.endswith("classifier") else llm.embed(TEXTS)
    assert_close(got, recorded(name))


def test_the_vocabulary_tells_whether_an_older_file_is_cased(tmp_path):
    metadata, tensors = read_parts(converted("bert", tmp_path, POOLED_ARCHIVE))
    del metadata["tokenizer.ggml.normalizer.lowercase"]
    tokens = metadata["tokenizer.ggml.tokens"][0]
    for capitals, same in ((tokens, False), ([t.replace("A", "\u732b") for t in tokens], True)):
        metadata["tokenizer.ggml.tokens"] = capitals
        with LLM(write_gguf(tmp_path / f"{same}.gguf", metadata, tensors)) as llm:
            assert (llm.tokenizer.encode("The Cat") == llm.tokenizer.encode("the cat")) == same


def test_a_reranker_whose_pooler_was_dropped_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"lacks the pooler.*safetensors"):
        LLM(converted("bert-reranker", tmp_path, POOLED_ARCHIVE))


@pytest.mark.parametrize("name", T5)
def test_t5_replies_as_its_original(tmp_path, name):
    want = recorded(name).astype(np.float64)
    want -= np.logaddexp.reduce(want, axis=1, keepdims=True)
    with LLM(converted(name, tmp_path, POOLED_ARCHIVE), weights="exact", kv="float32") as llm:
        (reply,) = llm.generate(
            [T5_TEXT], Sampling(max_tokens=T5_TOKENS, temperature=0, logprobs=0)
        )
    assert reply.token_ids == want.argmax(axis=1).tolist()
    np.testing.assert_allclose(reply.logprobs, want.max(axis=1), atol=1e-3)
