"""Reads a recording as people have it, a little at a time, and gives 16 kHz mono samples."""

import io
import math
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from importlib.util import find_spec
from reprlib import repr as brief
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qiln.errors import RequestError, UnsupportedError
from qiln.wording import clock_text, install_command

if TYPE_CHECKING:
    from qiln.media.audio.decoding import Decoder

Samples = NDArray[np.float32]

RATE = 16_000
_BLOCK = 10 * RATE
_LOUDEST = 1000.0  # floats may pass 1, but larger ones are integers that were never scaled


class TooLong(RequestError):
    """A recording lasts longer than the caller allows."""


def require_decoder() -> None:
    if find_spec("av") is None:
        raise UnsupportedError(f"reading audio files needs PyAV: {install_command('audio')}")


class Recording:
    """A path, a file's bytes, an open binary file, or 16 kHz samples. Nothing is opened yet."""

    def __init__(self, given: Any, name: str | None = None, most_seconds: float = math.inf) -> None:
        is_path = isinstance(given, str | os.PathLike)
        self.name = name or (os.fspath(given)[:200] if is_path else "the recording")
        self.expected: float | None = None  # seconds, if its header says, once it is open
        self.seconds = 0.0  # read so far
        self.damage: str | None = None  # what was wrong with a file whose good part was read
        self._most_seconds = most_seconds
        if isinstance(given, str) and given.lower().startswith(("http://", "https://")):
            raise RequestError(f"Qiln fetches no URL, such as {brief(given)}; give the file itself")
        if is_path or isinstance(given, bytes | bytearray | memoryview) or hasattr(given, "read"):
            require_decoder()
            self._given = given
        else:
            self._given = self._as_samples(given)
            self.expected = len(self._given) / RATE
        seeks = hasattr(given, "seekable") and given.seekable()
        self._position: int | None = given.tell() if seeks else None

    def check(self) -> None:
        """Raises what reading its start would. A pipe can be read only once, so it passes."""
        given = self._given
        if isinstance(given, str | os.PathLike):
            once = os.path.exists(given) and not (os.path.isfile(given) or os.path.isdir(given))
        else:
            once = hasattr(given, "read") and self._position is None
        if not once:
            with closing(self.blocks(RATE // 10)) as blocks:
                next(blocks)

    def blocks(self, size: int = _BLOCK) -> Generator[Samples, None, None]:
        """The samples from its start, in blocks of about that size."""
        self.seconds, count = 0.0, 0
        with ExitStack() as opened:
            for block in self._blocks(size, opened):
                count += len(block)
                self.seconds = count / RATE
                self._check_length(self.seconds)
                if not np.abs(block).max() <= _LOUDEST:
                    raise RequestError(
                        f"{self.name} has samples that are not finite, or far outside -1 to 1; "
                        "scale them to that range"
                    )
                yield block
        if not count:
            raise RequestError(f"{self.name} holds no sound that can be read; check the file")

    def _blocks(self, size: int, opened: ExitStack) -> Iterator[Samples]:
        if isinstance(self._given, np.ndarray):
            for start in range(0, len(self._given), size):
                block = self._given[start : start + size]
                scale = 2**-15 if block.dtype == np.int16 else 1
                yield block.astype(np.float32) * np.float32(scale)
            return
        decoder = self._open(opened)
        self.expected = decoder.expected
        self._check_length(decoder.promised or 0)
        yield from decoder.blocks(size)
        self.damage = decoder.damage()

    def _open(self, opened: ExitStack) -> "Decoder":
        from qiln.media.audio.decoding import Decoder

        given = self._given
        file: IO[bytes]
        if isinstance(given, str | os.PathLike):
            try:
                file = opened.enter_context(open(os.path.expanduser(given), "rb"))  # noqa: SIM115
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", error)
                raise RequestError(
                    f"{self.name} cannot be read ({reason}); check its path"
                ) from None
        elif isinstance(given, io.TextIOBase):
            raise RequestError(f"{self.name} is open as text; open it with 'rb'")
        elif hasattr(given, "read"):
            file = given
            if self._position is not None:
                file.seek(self._position)
        else:
            file = io.BytesIO(given)
        return opened.enter_context(closing(Decoder(file, self.name, RATE)))

    def _check_length(self, seconds: float) -> None:
        if seconds > self._most_seconds:
            raise TooLong(
                f"{self.name} is longer than the limit of {clock_text(self._most_seconds)}; "
                "send it in parts"
            )

    def _as_samples(self, given: Any) -> NDArray[Any]:
        try:
            samples = np.asarray(given)
        except (TypeError, ValueError, RuntimeError):
            samples = np.asarray(None)
        if not samples.ndim or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
            raise RequestError(
                f"{self.name} must be a path, a file's bytes, or 16 kHz samples as floats or "
                f"int16, not {brief(given)}"
            )
        if samples.size != max(samples.shape) and samples.size:
            raise RequestError(
                f"{self.name} has the shape {samples.shape}; give one channel, or their mean"
            )
        return samples.reshape(-1)


def read_samples(given: Any) -> Samples:
    """A whole recording at once."""
    return np.concatenate(list(Recording(given).blocks()))
