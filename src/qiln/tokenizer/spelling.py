"""The bytes that each token stands for."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qiln.tokenizer.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

# A byte-level vocabulary writes visible Latin-1 bytes as themselves, and the others from U+0100 up.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + place: byte for place, byte in enumerate(_HIDDEN_BYTES)}
_ALPHABET = frozenset(map(chr, {*range(0x100), *_TO_LATIN_1} - {*_HIDDEN_BYTES}))


def byte_level_bytes(piece: str) -> bytes:
    """An added token that is not written in the byte alphabet stands for its own text."""
    return (
        piece.translate(_TO_LATIN_1).encode("latin-1")
        if _ALPHABET.issuperset(piece)
        else piece.encode()
    )


def fallback_byte(piece: str) -> bytes | None:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else None


class Spelling:
    """Decoding one token alone would lose a leading space, or its part of a split character."""

    def __init__(self, tokenizer: "Tokenizer | None") -> None:
        self._backend = None if tokenizer is None else tokenizer.backend
        self._added = {} if self._backend is None else self._backend.get_added_tokens_decoder()
        self._byte_level = tokenizer is not None and tokenizer.is_byte_level

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def raw(self, token: int) -> bytes:
        piece: str | None = None if self._backend is None else self._backend.id_to_token(token)
        if piece is None:
            return b""
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return byte_level_bytes(piece)
        return fallback_byte(piece) or piece.replace("\u2581", " ").encode()

    def text(self, token: int) -> str:
        """As OpenAI writes a token among log-probabilities."""
        raw = self.raw(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
