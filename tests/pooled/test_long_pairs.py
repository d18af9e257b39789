"""Texts far beyond the context are cut as transformers cuts them, at a cost that follows them."""

from itertools import product

import pytest
from transformers import AutoTokenizer

from qiln import LLM
from qiln.engine.requests.intake import PromptTooLong
from qiln.llm.texts import TextReader


def test_a_pair_is_cut_as_transformers_cuts_it(reranker):
    oracle, lengths = AutoTokenizer.from_pretrained(reranker), (1, 30, 33, 66, 67, 68, 500, 501)
    pairs = [("cat " * first, "to " * second) for first, second in product(lengths, repeat=2)]
    with LLM(reranker, weights="exact", threads=1) as llm:
        got = list(llm.pooler.reader(None).read(pairs, "", True, True))
    for prompt, pair in zip(got, pairs, strict=True):
        want = oracle(*pair, truncation=True, max_length=66)
        assert prompt.tokens == want.input_ids
        assert prompt.spans[-1].start == want.token_type_ids.index(1)


def test_a_long_query_is_read_once_and_a_prompt_must_leave_room(reranker, monkeypatch):
    read, encode = [], TextReader._encode

    def counted(backend, given, **options):
        read.extend(len("".join(parts)) for parts in given)
        return encode(backend, given, **options)

    monkeypatch.setattr(TextReader, "_encode", staticmethod(counted))
    query = "cat " * 4000
    with LLM(reranker, weights="exact", threads=1) as llm:
        scores = llm.rerank(query, ["to be"] * 64, truncate=True)
        assert sum(read) < 2 * len(query)
        assert set(scores) == set(llm.rerank("cat " * 70, ["to be"], truncate=True))
        with pytest.raises(PromptTooLong, match=r"prompt alone .* no room"):
            llm.rerank("cat", ["to be"] * 64, prompt=query, truncate=True)
