"""The lines of a text file as people save it: any line ending, UTF-8, UTF-16 or UTF-32."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from qiln.errors import OptionError, RequestError
from qiln.inputs import SAMPLE_BYTES, detect_encoding

MAX_LINE_CHARACTERS = 2**24

# Undecodable bytes become a lone surrogate, so that only their own line fails.
_MARK_DAMAGE = "qiln.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", getattr(error, "end", 0)))
DAMAGE = re.compile("[\0\ud800-\udfff]")
_CONTROL = re.compile("[\0-\x06\x0e-\x19\x1c-\x1f]")  # leaves out tab, escape and the like


class Lines:
    """Yields each line's number with its stripped text, or with what is wrong with it."""

    def __init__(self, stream: io.BufferedReader, name: str, encoding: str | None = None) -> None:
        start = self.start_bytes = stream.peek()[:SAMPLE_BYTES]
        self._encoding, self._is_guessed = encoding or detect_encoding(start), not encoding
        self.name, self.start_is_cut = name, len(start) == SAMPLE_BYTES
        self._rewinds = stream.seekable() and stream.tell() == 0
        try:
            self._text = self._decoding(stream)
            self.start = start.decode(self._encoding, _MARK_DAMAGE)  # a preview; it may be cut off
        except (LookupError, UnicodeError):
            raise OptionError(f"unknown encoding {encoding!r}; try utf-8 or cp1252") from None
        is_utf8 = codecs.lookup(self._encoding).name.startswith("utf-8")
        self.is_plain_utf8 = is_utf8 and not start.startswith(codecs.BOM_UTF8)

    def rewind(self) -> BinaryIO:
        """Goes back to the start. A pipe is first copied to a file, so call it before reading."""
        stream = self._text.detach()
        with self._read_errors():
            if not self._rewinds:
                from shutil import copyfileobj
                from tempfile import TemporaryFile

                piped, stream = stream, TemporaryFile()  # noqa: SIM115
                copyfileobj(piped, stream)
                self._rewinds = True
            stream.seek(0)
        self._text = self._decoding(stream)
        return stream

    def as_written(self) -> Iterator[str]:
        """Every line from the start, with its own ending, and with DAMAGE left in it."""
        self.rewind()
        self._text.reconfigure(newline="")
        with self._read_errors():
            while line := self._text.readline():
                yield line

    def require_text(self) -> None:
        """A wrong guess garbles every line, and some of those would pass for prompts."""
        text = self.start
        if self._encoding.endswith(("-le", "-be")):
            # In the wrong byte order nothing is Latin, and a line feed is an unassigned character.
            is_latin = 2 * len(text.encode("latin-1", "ignore")) > len(text)
            is_text = (is_latin or "\n" in text) and "\u0a00" not in text
            is_text &= len(DAMAGE.findall(text)) <= self.start_is_cut + len(text) // 100
        else:
            # Binary data, or UTF-16 taken for UTF-8. One stray zero fails only its own line.
            controls, zeros = len(_CONTROL.findall(text)), text.count("\0")
            is_text = not (
                re.search("[\r\n]\0|\0[\r\n]", text)
                or zeros > max(1, len(text) // 100)
                or controls > max(1, len(text) // (25 if "\udcff" in text else 3))
            )
        if self._is_guessed and not is_text:
            raise RequestError(
                f"cannot tell the encoding of {self.name}, or it is not text; "
                "save it as UTF-8, or name its encoding, as in --encoding utf-16-le"
            )

    def __iter__(self) -> Iterator[tuple[int, str | RequestError]]:
        self.require_text()
        number = 0
        while line := self._take(self._text.readline):
            number += 1
            if len(line) == MAX_LINE_CHARACTERS and not line.endswith("\n"):
                while line and not line.endswith("\n"):
                    line = self._take(self._text.readline)
                yield number, RequestError(f"over the limit of {MAX_LINE_CHARACTERS} characters")
            elif DAMAGE.search(line):
                yield number, self.undecodable()
            # Joined files have a byte order mark in the middle; DOS ones end with Ctrl-Z.
            elif text := line.strip().strip("\ufeff\x1a").strip():
                yield number, text

    def whole(self) -> str:
        """All of it as one text, without the last line ending."""
        self.require_text()
        text = self._take(self._text.read)
        if len(text) == MAX_LINE_CHARACTERS:
            raise RequestError(f"{self.name} is over the limit of {len(text)} characters")
        if DAMAGE.search(text):
            raise RequestError(f"{self.name} is {self.undecodable()}")
        return text.removeprefix("\ufeff").removesuffix("\n")

    def _take(self, read: Callable[[int], str]) -> str:
        with self._read_errors():
            return read(MAX_LINE_CHARACTERS)

    def _decoding(self, stream: BinaryIO) -> "io.TextIOWrapper[BinaryIO]":
        return io.TextIOWrapper(stream, self._encoding, _MARK_DAMAGE)

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            raise RequestError(f"cannot read {self.name}: {error}") from error

    def undecodable(self) -> RequestError:
        return RequestError(
            f"not {self._encoding.upper().removesuffix('-SIG')} text; save it as UTF-8, "
            "or name its encoding, as in --encoding cp1252"
        )
