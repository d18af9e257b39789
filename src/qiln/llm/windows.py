"""Cuts a text of any length into overlapping inputs, whose tokens know their places in it."""

from dataclasses import dataclass
from typing import NamedTuple

from qiln.errors import RequestError
from qiln.llm.texts import TextReader
from qiln.prompt import Prompt
from qiln.tokenizer.tokenizer import reported_as


class Piece(NamedTuple):
    start: int  # in characters
    end: int
    continues: bool  # the word of the token before it


@dataclass(frozen=True)
class Window:
    prompt: Prompt
    first: int  # the place of the first of `pieces`, after any special tokens
    pieces: list[Piece]


class Windows:
    def __init__(self, reader: TextReader) -> None:
        self._reader, self._backend = reader, reader.backend
        self._prefix = getattr(self._backend.model, "continuing_subword_prefix", None)
        self.marks_pieces = bool(self._prefix)
        self.room = reader.limit - self._backend.num_special_tokens_to_add(False)
        if self.room < 1:
            raise RequestError("ctx_len leaves no room for a text; raise it")

    def cut(self, text: str, stride: int) -> list[Window]:
        """Neighbours share `stride` tokens. A text with no tokens has no windows."""
        with reported_as(RequestError, "the text cannot be tokenised; is it valid Unicode?"):
            (encoding,) = self._backend.encode_batch([text])
        ids, tokens, offsets = encoding.ids, encoding.tokens, encoding.offsets
        own = [place for place, part in enumerate(encoding.sequence_ids) if part is not None]
        if not own:
            return []
        pieces = [Piece(*offsets[n], self._continues(text, tokens[n], offsets[n][0])) for n in own]
        before, inner, after = ids[: own[0]], ids[own[0] : own[-1] + 1], ids[own[-1] + 1 :]
        starts = range(0, max(len(inner) - stride, 1), self.room - stride)
        return [
            Window(
                Prompt(self._reader.checked([*before, *inner[at : at + self.room], *after])),
                len(before),
                pieces[at : at + self.room],
            )
            for at in starts
        ]

    def _continues(self, text: str, token: str, start: int) -> bool:
        if self._prefix:
            return token.startswith(self._prefix)
        is_unknown = token == getattr(self._backend.model, "unk_token", None)
        return start > 0 and " " not in text[start - 1 : start + 1] and not is_unknown
