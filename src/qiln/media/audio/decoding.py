"""Decodes and resamples one file with FFmpeg's libraries, and notices if it is cut or damaged."""

import gc
from collections.abc import Iterator
from typing import IO

import av
import numpy as np
from av.filter.graph import Graph
from numpy.typing import NDArray

from qiln.errors import RequestError
from qiln.wording import clock_text

# FFmpeg also knows playlists, which would make it open other files and URLs.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,amr,asf,au,avi,mpeg,mpegts,wv,ac3"
_OPTIONS = {
    "format_whitelist": _CONTAINERS,
    "protocol_whitelist": "none",
    "max_size": "65536",  # bytes of a WAV file at a time; each packet costs Python calls
    "max_probe_packets": "1",  # or it searches a WAV file's samples for other formats, for 50 ms
}
_KINDS = "WAV, FLAC, MP3, Ogg, M4A, MP4 or WebM"
_SLACK_SECONDS = 0.25  # encoders pad, so a whole file can be a little short of its header
_MOST_FAULTS = 1000  # in a row; after that the rest is not sound
_TAGS = (b"ID3", b"TAG", b"APETAGEX")  # which stand between MP3 files that were joined
_LEAST_GAP, _LONGEST_GAP = 0.2, 600  # seconds; a longer one is a clock that jumped
_HEAD_BYTES = 4096
_OGG_HEADER, _OGG_PAGE = 27, 65307  # bytes; the latter at most
_UNKNOWN_SIZE = 0x7FFF0000  # a WAV file that was written to a pipe claims this much or more


class _Unnamed:
    """Hides a file's name, so that its content alone decides the format."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read = file.read
        if _seeks(file):
            self.seek, self.tell = file.seek, file.tell


class Decoder:
    def __init__(self, file: IO[bytes], name: str, rate: int) -> None:
        self._name, self._rate = name, rate
        self._count = self._missing = self._faults = 0
        self._resampler: av.AudioResampler | None = None
        head = _head_of(file)
        if head == b"":
            raise RequestError(f"{name} is empty; check the file")
        if head and head.startswith(b"OggS") and _ends_within_a_page(file):
            self._faults = 1
        try:
            self._container = av.open(
                _Unnamed(file),
                "r",
                container_options=_OPTIONS,
                metadata_errors="ignore",
            )
        except (av.FFmpegError, OSError, ValueError):
            if head and head[4:8] == b"ftyp":
                raise RequestError(
                    f"{name} is an MP4 or M4A file without its index, which comes last; "
                    "it was cut short, so copy it again"
                ) from None
            raise RequestError(f"{name} is not audio such as {_KINDS}; convert it") from None
        streams = [each for each in self._container.streams.audio if each.codec_context]
        if not streams:
            self.close()
            raise RequestError(f"{name} has no sound track that can be decoded; check the file")
        self._stream = streams[0]
        self.expected = self._duration()
        self.promised = self._promised(head or b"")  # the same, unless that is only a guess

    def blocks(self, size: int) -> Iterator[NDArray[np.float32]]:
        waiting, before = [], 0
        for part in self._parts():
            waiting.append(part)
            self._count += len(part)
            if self._count - before >= size:
                yield np.concatenate(waiting)
                waiting, before = [], self._count
        if waiting:
            yield np.concatenate(waiting)

    def damage(self) -> str | None:
        """Once it has been read."""
        seconds = self._count / self._rate
        if self.promised and seconds < self.promised - _SLACK_SECONDS:
            return (
                f"{self._name} is cut short or damaged: {clock_text(seconds)} of its "
                f"{clock_text(self.promised)} could be read"
            )
        if self._missing:
            lost = clock_text(self._missing / self._rate)
            return f"{self._name} has gaps or is damaged: {lost} of it count as silence"
        if self._faults:
            return f"{self._name} is cut short or damaged: {clock_text(seconds)} could be read"
        return None

    def close(self) -> None:
        self._container.close()
        _free(self._resampler)
        self._resampler = None

    def _parts(self) -> Iterator[NDArray[np.float32]]:
        """Joined files can change their rate or channels, and a track can have gaps."""
        form = None
        expected = (self._container.start_time or 0) / av.time_base
        for frame in self._frames():
            start = expected if frame.time is None else frame.time
            gap = start - expected if _LEAST_GAP < start - expected < _LONGEST_GAP else 0
            expected = start + frame.samples / frame.sample_rate
            new = frame.format.name, frame.layout.name, frame.sample_rate
            if gap or form != new:
                yield from _mono(self._resampler, None)
                _free(self._resampler)
                self._resampler, form = av.AudioResampler("flt", None, self._rate, self._rate), new
            missing = round(gap * self._rate)  # silence keeps the later times in step with a video
            self._missing += missing
            for first in range(0, missing, self._rate):
                yield np.zeros(min(self._rate, missing - first), np.float32)
            frame.pts = None
            try:
                yield from _mono(self._resampler, frame)
            except (av.FFmpegError, ValueError):
                self._faults += 1
                return
        yield from _mono(self._resampler, None)

    def _frames(self) -> Iterator[av.AudioFrame]:
        in_a_row = 0
        try:
            for packet in self._container.demux(self._stream):
                try:
                    frames = self._stream.decode(packet)
                except av.FFmpegError:
                    if bytes(packet).startswith(_TAGS):
                        continue
                    self._faults, in_a_row = self._faults + 1, in_a_row + 1
                    if in_a_row > _MOST_FAULTS:
                        return
                else:
                    in_a_row = 0
                    yield from frames
        except (av.FFmpegError, OSError, IndexError):
            self._faults += 1

    def _duration(self) -> float | None:
        stream, whole = self._stream, self._container.duration
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        return whole / av.time_base if whole and whole > 0 else None

    def _promised(self, head: bytes) -> float | None:
        kind = self._container.format.name.partition(",")[0]
        if kind == "wav":  # for a cut file, FFmpeg reports what is there
            place = head.find(b"data", 12)
            size = int.from_bytes(head[place + 4 : place + 8], "little") if place > 0 else 0
            bit_rate = self._stream.codec_context.bit_rate
            return 8 * size / bit_rate if bit_rate and 0 < size < _UNKNOWN_SIZE else None
        if kind == "mp3":  # without a Xing header, which also gives a start, it is an estimate
            return self.expected if self._stream.start_time else None
        if kind == "matroska":  # the length is that of its longest track
            return self.expected if len(self._container.streams) == 1 else None
        return self.expected if kind in ("flac", "mov", "aiff") else None


def _mono(
    resampler: av.AudioResampler | None, frame: av.AudioFrame | None
) -> Iterator[NDArray[np.float32]]:
    """Without a frame, what the resampler still holds."""
    for each in resampler.resample(frame) if resampler else ():
        channels = each.to_ndarray().reshape(each.samples, -1).T
        yield sum(channels[1:], channels[0]) / len(channels)


def _free(resampler: av.AudioResampler | None) -> None:
    """Parts its graph from its filters, since PyAV 18 has no call for that.

    They refer to each other, so its buffers and a thread for each core would stay until a
    collection, which may be thousands of files later.
    """
    graphs = [each for each in gc.get_referents(resampler) if isinstance(each, Graph)]
    for filters in gc.get_referents(*graphs):
        if isinstance(filters, dict | list):
            filters.clear()


def _seeks(file: IO[bytes]) -> bool:
    return hasattr(file, "seekable") and file.seekable()


def _head_of(file: IO[bytes]) -> bytes | None:
    if not _seeks(file):
        return None
    start, head = file.tell(), file.read(_HEAD_BYTES)
    file.seek(start)
    return head


def _ends_within_a_page(file: IO[bytes]) -> bool:
    """An Ogg file states no length, but each of its pages does."""
    start = file.tell()
    file.seek(max(start, file.seek(0, 2) - _OGG_PAGE))
    page = b"OggS" + file.read().rpartition(b"OggS")[2]
    file.seek(start)
    if len(page) < _OGG_HEADER:
        return True
    count = page[_OGG_HEADER - 1]
    return len(page) < _OGG_HEADER + count + sum(page[_OGG_HEADER : _OGG_HEADER + count])
