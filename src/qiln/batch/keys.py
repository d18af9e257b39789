"""What a saved result answers: a row's prompt and settings, wherever the row stands."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from qiln.batch.entry import BadLine, Entry, Item, must_be_whole
from qiln.batch.pictures import file_bytes, has_pictures, with_files
from qiln.engine.sampling.settings import Sampling
from qiln.errors import RequestError

_DEFAULTS = vars(Sampling())


@dataclass(frozen=True)
class Key:
    """A record's `request` is these, joined by dots."""

    run: str  # of the model and the flags. It tells another command from other rows
    content: str  # of all that decides the result
    # Only where the result is a random sample, so that each of two equal rows has its own.
    row: str = ""  # of the row's id and cells, by which it finds its own again
    sample: str = ""  # tells two samples from two copies of one

    def __str__(self) -> str:
        return f"{self.run}.{self.content}.{self.row}.{self.sample}".rstrip(".")

    @classmethod
    def parse(cls, request: str) -> "Key":
        return cls(*request.split(".", 3))


class Keys:
    def __init__(
        self, settings: str, flags: Any = None, pixels: int | None = None, all_random: bool = False
    ) -> None:
        """`settings` stands for the model, and `flags` for how rows become items."""
        self.settings, self._pixels, self._all_random = settings, pixels, all_random
        self.run = _digest((settings, flags))[:8]

    def of(self, item: Item, sample: str | None = None) -> Key:
        """Reads the item's pictures."""
        if isinstance(item, BadLine):
            return Key(self.run, _digest(item.problem))
        content = _digest(self._deciding(item, self._picture_digest))
        if not (self._all_random or is_random(item.sampling)):
            return Key(self.run, content)
        cells = sorted((name, _light(cell)) for name, cell in (item.cells or {}).items())
        row = _digest((item.id, cells))[:16]
        return Key(self.run, content, row, sample or os.urandom(8).hex())

    def mark(self, item: Item) -> int:
        """Tells whether a row is still the one that was read before. It opens no file."""
        held = item.problem if isinstance(item, BadLine) else self._deciding(item, _light)
        return xxh3_64_intdigest(ascii(held).encode())

    def _deciding(self, entry: Entry, picture: Callable[[str | bytes], Any]) -> Any:
        prompt, sampling = entry.prompt, sampling_settings(entry.sampling, must_be_whole(entry))
        if has_pictures(entry):
            prompt = [with_files(prompt, picture), self._pixels]
        return self.settings, prompt, sampling, entry.adapter, entry.raw, sorted(entry.chat.items())

    def _picture_digest(self, file: str | bytes) -> str | None:
        try:
            return xxh3_128_hexdigest(file_bytes(file))
        except RequestError:
            return None  # its row will fail, and say why


def is_random(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and sampling.seed is None


def sampling_settings(sampling: Sampling, is_whole: bool) -> dict[str, Any]:
    """Without those at their defaults, so that a later release's new setting changes no key.

    A reply that must be whole does not depend on max_tokens, so a later run may raise it.
    """
    settings = {name: each for name, each in vars(sampling).items() if each != _DEFAULTS[name]}
    if is_whole:
        settings.pop("max_tokens", None)
    return settings


def _light(value: Any) -> Any:
    return xxh3_128_hexdigest(value) if isinstance(value, bytes) else value


def _digest(value: Any) -> str:
    return xxh3_128_hexdigest(ascii(value).encode())
