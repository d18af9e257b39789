"""The lines of a text file as people save it: any line ending or encoding, perhaps compressed."""

import codecs
import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from lzma import LZMAError
from typing import BinaryIO

from qiln.batch.compression import unpacking
from qiln.errors import OptionError, RequestError
from qiln.inputs import SAMPLE_BYTES, detect_encoding
from qiln.progress import warn

MAX_LINE_CHARACTERS = 2**24
_START_BYTES = 4096
_LATIN = ("cp1252", "cp1250", "cp1254")  # the code pages in which Windows saves text
_OTHER_SCRIPTS = (
    "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "big5hkscs",
)  # fmt: skip
_FEW_ACCENTS = 16  # too few to tell one code page from another

# Undecodable bytes become a lone surrogate, so that only their own line fails.
_MARK_DAMAGE = "qiln.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", getattr(error, "end", 0)))
DAMAGE = re.compile("[\0\ud800-\udfff]")
_CONTROL = re.compile("[\0-\x06\x0e-\x19\x1c-\x1f]")  # leaves out tab, escape and the like


class Lines:
    """Yields each line's number with its stripped text, or with what is wrong with it."""

    def __init__(self, stream: io.BufferedReader, name: str, encoding: str | None = None) -> None:
        self.name, self._given, self._is_guessed = name, encoding, not encoding
        self.rewinds = stream.seekable() and stream.tell() == 0
        self._has_told = False
        self._text: io.TextIOWrapper[BinaryIO]
        with self._read_errors():
            if content := unpacking(stream, stream.peek()):
                stream = io.BufferedReader(content)
            self._begin(stream)

    def rewind(self) -> BinaryIO:
        """Goes back to the start. A pipe is first copied to a file, so call it before reading."""
        stream = self._text.detach()
        with self._read_errors():
            if self.rewinds:
                stream.seek(0)
                self._text = self._decoding(stream)
                return stream
            from shutil import copyfileobj
            from tempfile import TemporaryFile

            copy = TemporaryFile()  # noqa: SIM115
            copyfileobj(stream, copy)
            copy.seek(0)
            self.rewinds = True
            self._begin(copy)
            return copy

    def _begin(self, stream: io.BufferedReader | io.BufferedRandom) -> None:
        start = self.start_bytes = stream.peek()[:_START_BYTES]
        self.start_is_cut = len(start) == _START_BYTES
        self._sample = _telling_part(stream) if self.rewinds and self._is_guessed else start
        is_whole = self.rewinds and len(self._sample) < _START_BYTES
        self._encoding = self._given or detect_encoding(
            self._sample, _code_pages(self._sample, is_whole)
        )
        try:
            self._text = self._decoding(stream)
            self.start = start.decode(self._encoding, _MARK_DAMAGE)  # a preview; it may be cut off
        except (LookupError, UnicodeError):
            raise OptionError(f"unknown encoding {self._given!r}; try utf-8 or cp1252") from None
        is_utf8 = codecs.lookup(self._encoding).name.startswith("utf-8")
        self.is_plain_utf8 = is_utf8 and not start.startswith(codecs.BOM_UTF8)

    def as_written(self) -> Iterator[str]:
        """Every line from the start, with its own ending, and with DAMAGE left in it."""
        self.rewind()
        self.require_text()
        self._text.reconfigure(newline="")
        with self._read_errors():
            while line := self._text.readline():
                yield line

    def require_text(self) -> None:
        """A wrong guess garbles every line, and some of those would pass for prompts."""
        text, is_code_page = self.start, not self._encoding.startswith("utf")
        if self._encoding.endswith(("-le", "-be")):
            # In the wrong byte order nothing is Latin, and a line feed is an unassigned character.
            is_latin = 2 * len(text.encode("latin-1", "ignore")) > len(text)
            is_text = (is_latin or "\n" in text) and "\u0a00" not in text
            is_text &= len(DAMAGE.findall(text)) <= self.start_is_cut + len(text) // 100
        else:
            # Binary data, or UTF-16 taken for UTF-8. One stray zero fails only its own line.
            controls, zeros = len(_CONTROL.findall(text)), text.count("\0")
            is_odd = "\udcff" in text or is_code_page
            is_text = not (
                re.search("[\r\n]\0|\0[\r\n]", text)
                or zeros > max(1, len(text) // 100)
                or controls > max(1, len(text) // (25 if is_odd else 3))
            )
        if self._is_guessed and not is_text:
            raise RequestError(
                f"cannot tell the encoding of {self.name}, or it is not text; "
                "save it as UTF-8, or name its encoding, as in --encoding utf-16-le"
            )
        if self._is_guessed and is_code_page and not self._has_told:
            self._has_told = True
            words = self._sample.decode(self._encoding, "replace").split()
            word = next((word for word in words if not word.isascii()), "")
            warn(
                f"{self.name} is not UTF-8, and is read as {self._encoding}, which gives "
                f"{word[-30:]!r}; if that is wrong, save it as UTF-8, or give --encoding"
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
        except (OSError, UnicodeError, EOFError, zlib.error, LZMAError) as error:
            raise RequestError(f"cannot read {self.name}: {error}") from error

    def undecodable(self) -> RequestError:
        return RequestError(
            f"not {self._encoding.upper().removesuffix('-SIG')} text; save it as UTF-8, "
            "or name its encoding, as in --encoding cp1252"
        )


def _telling_part(stream: BinaryIO) -> bytes:
    """ASCII is the same in every code page, and a table's first accent may be far down."""
    blocks = iter(partial(stream.read, _START_BYTES), b"")
    part = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    part += stream.read(SAMPLE_BYTES - len(part))
    stream.seek(0)
    return part


def _code_pages(sample: bytes, is_whole: bool) -> Sequence[str]:
    """None for text that is mostly UTF-8: a bad byte must not change how other lines are read."""
    text = codecs.utf_8_decode(sample, "surrogateescape", is_whole)[0]
    bad = len(re.findall("[\udc80-\udcff]", text))
    if 2 * bad <= len(re.findall("[^\0-\x7f]", text)):
        return ()
    if re.search(b"[\x80-\xff]{4}", sample):  # a word with no Latin letter
        return _LATIN + _OTHER_SCRIPTS
    return _LATIN[:1] if bad < _FEW_ACCENTS else _LATIN
