"""The bytes that each token stands for."""

from qiln.tokenizer.byte_tokens import byte_level_bytes, fallback_byte
from qiln.tokenizer.tokenizer import Tokenizer


class Spelling:
    """Decoding one token alone would lose a leading space, or its part of a split character."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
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
