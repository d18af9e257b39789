"""The lines of a text file as people save it: any line ending, UTF-8, UTF-16 or UTF-32."""

import codecs
import io
import re
from collections.abc import Callable, Iterator

from qiln.errors import OptionError, RequestError
from qiln.inputs import detect_encoding

MAX_LINE_CHARACTERS = 2**24

# Undecodable bytes become a lone surrogate, so that they spoil their own line and no other.
_MARK_DAMAGE = "qiln.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", getattr(error, "end", 0)))
_DAMAGE = re.compile("[\0\ud800-\udfff]")


class Lines:
    """Yields each line's number with its stripped text, or with what is wrong with it."""

    def __init__(self, stream: io.BufferedReader, name: str, encoding: str | None = None) -> None:
        self._encoding = encoding or detect_encoding(stream.peek())
        self._name = name
        try:
            self._text = io.TextIOWrapper(stream, self._encoding, _MARK_DAMAGE)
        except LookupError:
            raise OptionError(f"unknown encoding {encoding!r}; try utf-8 or cp1252") from None

    def __iter__(self) -> Iterator[tuple[int, str | RequestError]]:
        number = 0
        while line := self._take(self._text.readline):
            number += 1
            if len(line) == MAX_LINE_CHARACTERS and not line.endswith("\n"):
                while line and not line.endswith("\n"):
                    line = self._take(self._text.readline)
                yield number, RequestError(f"over the limit of {MAX_LINE_CHARACTERS} characters")
            elif _DAMAGE.search(line):
                yield number, self._undecodable()
            # Joined files have a byte order mark in the middle; DOS ones end with Ctrl-Z.
            elif text := line.strip().strip("\ufeff\x1a").strip():
                yield number, text

    def whole(self) -> str:
        """All of it as one text, without the last line ending."""
        text = self._take(self._text.read)
        if len(text) == MAX_LINE_CHARACTERS:
            raise RequestError(f"{self._name} is over the limit of {len(text)} characters")
        if _DAMAGE.search(text):
            raise RequestError(f"{self._name} is {self._undecodable()}")
        return text.removeprefix("\ufeff").removesuffix("\n")

    def _take(self, read: Callable[[int], str]) -> str:
        try:
            return read(MAX_LINE_CHARACTERS)
        except (OSError, UnicodeError) as error:
            raise RequestError(f"cannot read {self._name}: {error}") from error

    def _undecodable(self) -> RequestError:
        return RequestError(
            f"not {self._encoding.upper().removesuffix('-SIG')} text; save it as UTF-8, "
            "or name its encoding, as in --encoding cp1252"
        )
