"""The index must give exactly what the whole tokenizer gives."""

import json
import random

import pytest
import tokenizers

from qiln.checkpoint.hub import locate
from qiln.checkpoint.layout import TOKEN_INDEX
from qiln.tokenizer import index as token_index
from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer
from tests.support.files import edit_json, flip_a_bit
from tests.support.sentencepiece import AS_IS, train_sentencepiece

ODDS = [" ", "  ", "\n", "\t", "é", "e\u0301", "日本", "🙂", "\0", "\x04", "'s", "123", "\uffff"]


def published(name, **model):
    def build(folder):
        backend = load_tokenizer(locate(name, ["tokenizer*.json"])).backend
        content = json.loads(backend.to_str())
        content["model"].update(model)
        backend = tokenizers.Tokenizer.from_str(json.dumps(content))
        backend.add_special_tokens(["<|new|>"])
        backend.add_tokens([tokenizers.AddedToken("strip me", lstrip=True, rstrip=True)])
        return Tokenizer(backend, {"eos_token": "<|new|>"})

    return build


def trained(**settings):
    def build(folder):
        train_sentencepiece(folder, model_type="bpe", **settings)
        return load_tokenizer(folder)

    return build


@pytest.fixture(autouse=True)
def index_small_vocabularies(monkeypatch):
    monkeypatch.setattr(token_index, "SMALLEST_VOCABULARY", 1)


@pytest.mark.parametrize(
    "build",
    [
        published("HuggingFaceTB/SmolLM2-135M-Instruct"),
        published("openai-community/gpt2", ignore_merges=True),
        trained(**AS_IS),
        trained(byte_fallback=False),
    ],
    ids=["digits-apart", "whole-words", "byte-fallback", "unknowns"],
)
def test_random_texts_and_ids(tmp_path, monkeypatch, build):
    monkeypatch.setattr("qiln.tokenizer.tokenizer._INDEXED_TEXTS", 10**6)
    whole = build(tmp_path)
    whole.save(tmp_path)
    indexed = load_tokenizer(tmp_path)
    added = [token.content for token in whole.backend.get_added_tokens_decoder().values()]
    rng, size = random.Random(0), whole.backend.get_vocab_size()
    for _ in range(60):
        ids = [rng.randrange(rng.choice((300, size + 5))) for _ in range(rng.randrange(12))]
        ids += [whole.eos_id]
        for skip in (True, False):
            assert indexed.decode(ids, skip) == whole.decode(ids, skip)
        parts = [whole.decode([i]) for i in ids] + rng.sample(ODDS, 3) + rng.sample(added, 2)
        text = "".join(rng.sample(parts, len(parts)))
        assert indexed.encode(text) == whole.encode(text), text
    assert (indexed.bos_id, indexed.eos_id) == (whole.bos_id, whole.eos_id)
    assert indexed.special_ids == whole.special_ids != {}
    assert "backend" not in vars(indexed) and hasattr(indexed, "_index")


def test_the_whole_tokenizer_takes_over_even_after_its_files_are_gone(checkpoint):
    whole = load_tokenizer(checkpoint)
    whole.save(checkpoint)
    indexed = load_tokenizer(checkpoint)
    (checkpoint / "tokenizer.json").unlink()
    for _ in range(10):
        assert indexed.encode("the sea") == whole.encode("the sea")
    assert "backend" in vars(indexed)


def test_a_stale_or_damaged_index_is_not_used(checkpoint):
    load_tokenizer(checkpoint).save(checkpoint)
    assert type(load_tokenizer(checkpoint)) is not Tokenizer
    flip_a_bit(checkpoint / TOKEN_INDEX)
    assert type(load_tokenizer(checkpoint)) is Tokenizer
    load_tokenizer(checkpoint).save(checkpoint)
    edit_json(checkpoint / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert load_tokenizer(checkpoint).encode("A") == load_tokenizer(checkpoint).encode("a")


def test_other_kinds_of_model_get_no_index(tmp_path):
    train_sentencepiece(tmp_path, model_type="unigram")
    load_tokenizer(tmp_path).save(tmp_path)
    assert not (tmp_path / TOKEN_INDEX).exists()
