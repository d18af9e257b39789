"""A reply as a series of blocks, which is how the Responses and Messages APIs present it."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from qiln.chat.reply import Part, ToolCall

Change = Literal["opened", "grew", "closed", "dropped"]


@dataclass
class Block:
    kind: str  # reasoning, content or call
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    call: ToolCall | None = None  # once it is complete

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blocks:
    def __init__(self) -> None:
        self.closed: list[Block] = []
        self._open: Block | None = None

    def follow(self, parts: Iterable[Part]) -> Iterator[tuple[Change, Block]]:
        """A block that grew has its new text last among its pieces."""
        for kind, run in groupby(parts, lambda part: part.kind):
            *earlier, (_, text, call) = run
            text = "".join([part.text for part in earlier]) + text
            if kind == "call":
                yield from self.close()
                self._open = Block(kind, text)
                yield "opened", self._open
            elif self._open and kind == "called":
                self._open.call = call
                yield from self.close()
            elif self._open and kind == "dropped":
                yield "dropped", self._open
                self._open = None
            elif text:
                if self._open is None or kind not in ("arguments", self._open.kind):
                    yield from self.close()
                    self._open = Block(kind)
                    yield "opened", self._open
                self._open.pieces.append(text)
                yield "grew", self._open

    def close(self) -> Iterator[tuple[Change, Block]]:
        if block := self._open:
            self._open = None
            self.closed.append(block)
            yield "closed", block

    def take_all(self, parts: Iterable[Part]) -> None:
        for _ in (*self.follow(parts), *self.close()):
            pass
