"""The two ways in which vocabularies write raw bytes: byte-level BPE, and byte fallback."""

import re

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
