"""A tokenizer's vocabulary, for grammars."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qiln.errors import UnsupportedError
from qiln.tokenizer.spelling import Spelling

if TYPE_CHECKING:
    from qiln.tokenizer.tokenizer import Tokenizer

_SAMPLE = "Unquestionably, {a: 12}"


class TokenTable:
    """A vocabulary as llguidance takes it.

    Its own reader of tokenizer.json denies that a token such as <think> is text, and fails on
    a grammar that spells out a special token.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: list[int]) -> None:
        self._backend = tokenizer.backend
        spelling = Spelling(tokenizer)
        sample = self._encode(_SAMPLE)
        if (
            b"".join(map(spelling.raw, sample)).strip()
            != self._backend.decode(sample).strip().encode()
        ):
            raise UnsupportedError(
                "json_schema and regex need a byte-level or SentencePiece tokenizer"
            )
        texts = [b"" if spelling.is_special(t) else spelling.raw(t) for t in range(vocab_size)]
        for token in stop_ids:
            texts[token] = b""
        # llguidance insists on an end token. It gets one past the vocabulary, since a model may
        # have none or several; `Constraint` deals with the real ones.
        texts.append(b"")
        self.eos_token_id, self.bos_token_id = vocab_size, None
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        self.tokens = [text or b"<[%d]>" % token for token, text in enumerate(texts)]
        self._texts = {token: text for token, text in enumerate(texts) if text}
        self._ids = {text: token for token, text in self._texts.items()}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text: the tokenizer's own, unless it changes the text."""
        ids = self._encode(text.decode())
        if (
            all(token in self._texts for token in ids)
            and b"".join(map(self._texts.__getitem__, ids)) == text
        ):
            return ids
        ids, start = [], 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                break
            ids.append(self._ids[text[start:end]])
            start = end
        return ids

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids
