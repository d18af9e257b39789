"""From tokens to text as they arrive, at a fixed cost for each token."""

import re
from codecs import utf_8_decode
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qiln.tokenizer.tokenizer import Tokenizer

_LONGEST_UNFINISHED = 3  # bytes of one character
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Detokenizer:
    """Gives out whole characters. One that is unfinished when the tokens end is left out."""

    def __init__(self, tokenizer: "Tokenizer", prompt: Sequence[int]) -> None:
        """`prompt` is the text that is being continued; a reply has none."""
        self._tokenizer = tokenizer
        self._previous: list[int] = []  # a decoder spaces a token by whether one came before
        self._unfinished = b""
        self._begun_by_prompt = False
        for token in prompt[-_LONGEST_UNFINISHED:]:
            self.push(token)
            if tokenizer.bytes_of(token) == b"":
                self._previous, self._unfinished = [], b""
        self._begun_by_prompt = bool(self._unfinished)

    def push(self, token: int) -> str:
        data = self._tokenizer.bytes_of(token)
        if data == b"":
            return ""
        previous, self._previous = self._previous, [token]
        if data is not None and (previous or not data.isascii()):
            return self._characters(data)
        broken = self._characters(b"", final=True)
        decode = self._tokenizer.decode
        return broken + decode([*previous, token])[len(decode(previous)) :]

    def _characters(self, data: bytes, final: bool = False) -> str:
        data = self._unfinished + data
        if self._begun_by_prompt:
            try:
                self._begun_by_prompt = not utf_8_decode(data, "strict", final)[1]
            except UnicodeDecodeError as error:  # the prompt's broken bytes stay the prompt's
                data, self._begun_by_prompt = data[error.end if error.start == 0 else 0 :], False
        if self._tokenizer.is_byte_level:
            text, used = utf_8_decode(data, "replace", final)
        else:  # byte fallback replaces each byte of a broken character
            text, used = utf_8_decode(data, "surrogateescape", final)
            text = _ESCAPED_BYTE.sub("\ufffd", text)
        self._unfinished = data[used:]
        return text
