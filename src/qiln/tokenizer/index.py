"""Tokenises the first few prompts without building the whole BPE model, which is slow to load.

BPE can only ever make tokens that are substrings of its input. So a model that has just those
tokens, and the merges that make them, gives exactly the ids that the whole one would.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from qiln.store.digests import bytes_digest

SMALLEST_VOCABULARY = 4096  # a smaller one loads quickly enough
_SEPARATOR = "\uffff"  # not a character, so hardly ever in a token
_OTHER_RULES = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")


class _Tokens:
    """The vocabulary in one text. A list of its tokens is slow to make, to search and to free."""

    def __init__(self, joined: str) -> None:
        self._text = f"{_SEPARATOR}{joined}{_SEPARATOR}"
        self._characters = _characters(self._text)
        self._separators = np.flatnonzero(self._characters == ord(_SEPARATOR))

    def __len__(self) -> int:
        return len(self._separators) - 1

    def __getitem__(self, token: int) -> str:
        return self._text[self._separators.item(token) + 1 : self._separators.item(token + 1)]

    def id_of(self, token: str) -> int | None:
        at = -1 if _SEPARATOR in token else self._text.find(f"{_SEPARATOR}{token}{_SEPARATOR}")
        return None if at < 0 else int(np.searchsorted(self._separators, at))

    def within(self, text: str) -> list[int]:
        """The ids of its substrings. Only tokens whose every pair of neighbours is in it can be."""
        is_absent = np.ones(2**16, bool)
        is_absent[_pair_hashes(_characters(text))] = False
        absent = is_absent.take(_pair_hashes(self._characters))
        absent[self._separators[:-1]] = absent[self._separators[1:] - 1] = False
        ruled_out = np.logical_or.reduceat(absent, self._separators[:-1])
        return [i for i in np.flatnonzero(~ruled_out).tolist() if self[i] in text]


def _characters(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _pair_hashes(characters: NDArray[np.uint32]) -> NDArray[np.uint16]:
    low = characters.astype(np.uint16)
    return low[:-1] * np.uint16(509) + low[1:]


class TokenIndex:
    def __init__(self, content: dict[str, Any]) -> None:
        self._frame = content["frame"]  # tokenizer.json, without its vocabulary and merges
        self._tokens = _Tokens(content["tokens"])
        # Each id's merges end with a semicolon. Finding semicolons is quicker than splitting.
        self._merges: bytes = f";{content['merges']};".encode()
        self._merge_ends = np.flatnonzero(np.frombuffer(self._merges, np.uint8) == ord(";"))
        self._alphabet: list[int] = content["alphabet"]
        self.special = {t["content"]: t["id"] for t in self._frame["added_tokens"] if t["special"]}
        self._speller = self._model_of([])

    def tokenizer_for(self, text: str) -> tokenizers.Tokenizer:
        """A tokenizer that is right for this text alone."""
        spelt = "".join(self._speller.encode(text, add_special_tokens=False).tokens)
        return self._model_of(self._tokens.within(spelt))

    def decode(self, ids: Sequence[int], skip_special: bool) -> str:
        tokens = [self._tokens[i] for i in ids if 0 <= i < len(self._tokens)]
        kept = [token for token in tokens if token not in self.special] if skip_special else tokens
        text: str = self._speller.decoder.decode(kept)
        return text

    @property
    def decoder(self) -> Any:
        return self._speller.decoder

    def id_to_token(self, token: int) -> str | None:
        return self._tokens[token] if 0 <= token < len(self._tokens) else None

    def token_to_id(self, token: str) -> int | None:
        found: int | None = self._speller.token_to_id(token)
        return self._tokens.id_of(token) if found is None else found

    def _merges_of(self, token: int) -> list[bytes]:
        return self._merges[self._merge_ends[token] + 1 : self._merge_ends[token + 1]].split()

    def _model_of(self, ids: Sequence[int]) -> tokenizers.Tokenizer:
        ranked = sorted(
            (int(rank), self._tokens[i][: int(cut)], self._tokens[i][int(cut) :])
            for i in ids
            for rank, cut in (merge.split(b":") for merge in self._merges_of(i))
        )
        vocab = {self._tokens[i]: i for i in (*self._alphabet, *ids)}
        model = {**self._frame["model"], "vocab": vocab, "merges": [pair for _, *pair in ranked]}
        return tokenizers.Tokenizer.from_str(json.dumps({**self._frame, "model": model}))


def read_index(index: bytes, tokenizer_json: bytes) -> TokenIndex | None:
    """None if the index is unreadable, or was made from another tokenizer."""
    try:
        content = msgspec.json.decode(index)
        seal = _seal(tokenizer_json, content)
        return TokenIndex(content) if content["seal"] == seal else None
    except Exception:  # the library has no error class; the caller loads the whole tokenizer
        return None


def build_index(backend: tokenizers.Tokenizer, tokenizer_json: str) -> str | None:
    """None for a tokenizer that is small, or that the substring rule does not hold for."""
    frame = json.loads(tokenizer_json)
    model = frame["model"]
    if model["type"] != "BPE" or len(model["vocab"]) < SMALLEST_VOCABULARY:
        return None
    vocab, pairs = model.pop("vocab"), model.pop("merges")
    ids = {**vocab, **{token["content"]: token["id"] for token in frame["added_tokens"]}}
    tokens = [backend.id_to_token(i) or "" for i in range(len(ids))]
    plain = all(ids.get(token) == i and _SEPARATOR not in token for i, token in enumerate(tokens))
    if not plain or not _follows_the_rule(frame, vocab):
        return None
    merges: list[list[str]] = [[] for _ in tokens]
    for rank, (left, right) in enumerate(pairs):
        merges[vocab[left + right]].append(f"{rank}:{len(left)}")
    always = {
        model.get("unk_token"),
        *_byte_tokens(),
        *(t["content"] for t in frame["added_tokens"]),
    }
    content = {
        "frame": frame,
        "alphabet": [i for i, token in enumerate(tokens) if len(token) == 1 or token in always],
        "tokens": _SEPARATOR.join(tokens),
        "merges": ";".join(map(" ".join, merges)),
    }
    content["seal"] = _seal(tokenizer_json.encode(), content)
    return json.dumps(content, ensure_ascii=False)


def _follows_the_rule(frame: dict[str, Any], vocab: dict[str, int]) -> bool:
    model = frame["model"]
    if any(map(model.get, _OTHER_RULES)) or not frame["decoder"]:
        return False
    # To keep their ids, added tokens join the small model's vocabulary. It must never find them.
    outside = {t["content"]: t for t in frame["added_tokens"] if t["content"] not in vocab}
    if any(len(text) == 1 or token["single_word"] for text, token in outside.items()):
        return False
    if model.get("ignore_merges"):  # whole words are looked up before they are spelt out
        disguised = any(not text.isascii() and set(text) <= vocab.keys() for text in outside)
        return not (frame["normalizer"] or disguised) and set("".join(vocab)) <= vocab.keys()
    return True


def _byte_tokens() -> Iterable[str]:
    return (f"<0x{byte:02X}>" for byte in range(256))


def _seal(tokenizer_json: bytes, content: dict[str, Any]) -> str:
    small = json.dumps([content["frame"], content["alphabet"]])
    texts = (small, content["tokens"], content["merges"])
    return bytes_digest([tokenizer_json, *(text.encode() for text in texts)])
