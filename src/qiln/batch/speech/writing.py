"""Writes transcripts as text, subtitles, JSON or a table."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Any, BinaryIO

import msgspec

from qiln.batch.entry import Item, Row
from qiln.batch.formats import TABLES
from qiln.batch.records import json_text
from qiln.batch.saved import Joined
from qiln.batch.tables.results import ResultFields
from qiln.batch.tables.writing import write_table
from qiln.llm.transcribe import subtitles
from qiln.llm.transcribe.results import Segment, Transcript

_RECORDINGS = ResultFields(
    {"file": "string", "text": "string", "language": "string", "duration": "number"}, ["notice"]
)
_TIMED = ResultFields(
    {"file": "string", "start": "number", "end": "number", "text": "string"}, ["notice"]
)


class Format:
    def __init__(self, name: str, timestamps: str | None, several: bool) -> None:
        """Text and tables show times only if `timestamps` asks for a segment's or a word's."""
        self.name, self._timestamps, self._several = name, timestamps, several

    def opening(self, file: str) -> str:
        if self.name == "vtt":
            return subtitles.VTT_HEADER
        return f"==> {file} <==\n" if self.name == "text" and self._several else ""

    def part(self, segments: Sequence[Segment], before: int) -> str:
        """For segments that follow so many others."""
        if self.name == "srt":
            return subtitles.srt(segments, before + 1)
        if self.name == "vtt":
            return subtitles.vtt_cues(segments)
        if self.name != "text":
            return ""
        if self._timestamps is None:
            return "".join(f"{each.text}\n" for each in segments)
        return "".join(f"{x.start:.2f}\t{x.end:.2f}\t{x.text}\n" for x in self._timed(segments))

    def closing(self, file: str, transcript: Transcript) -> str:
        if self.name not in ("json", "jsonl"):
            return ""
        fields = asdict(transcript)
        for segment in fields["segments"]:
            del segment["tokens"], segment["logprobs"]
        return json_text({"file": file, **fields}) + "\n"

    def write(self, output: BinaryIO, joined: Joined) -> None:
        if self.name in TABLES:
            kind = _TIMED if self._timestamps else _RECORDINGS
            write_table(self.name, _NoColumns(), kind, output, lambda: self._rows(joined))
            return
        is_list = self.name == "json" and self._several
        output.write(b"[\n" * is_list)
        for place, (item, record) in enumerate(joined()):
            text = "," * (is_list and place > 0) + self._whole(item.id, record)
            output.write(text.encode("utf-8", "backslashreplace"))
        output.write(b"]\n" * is_list)

    def _whole(self, file: str, record: dict[str, Any]) -> str:
        if "error" in record:
            failure = json_text({"file": file, "error": record["error"]})
            return f"{failure}\n" if self.name in ("json", "jsonl") else ""
        transcript = msgspec.convert(record, Transcript)
        return (
            self.opening(file) + self.part(transcript.segments, 0) + self.closing(file, transcript)
        )

    def _rows(self, joined: Joined) -> Iterator[tuple[Item, dict[str, Any]]]:
        for item, record in joined():
            row = {**record, "file": item.id}
            is_timed = self._timestamps and "error" not in record
            parts = self._timed(msgspec.convert(record, Transcript).segments) if is_timed else []
            for each in parts:
                yield item, {**row, "start": each.start, "end": each.end, "text": each.text}
            if not parts:
                yield item, row

    def _timed(self, segments: Sequence[Segment]) -> Sequence[Any]:
        return [w for s in segments for w in s.words] if self._timestamps == "word" else segments


class _NoColumns:
    """A table with only results. The file's name is one, so that no name can be a formula."""

    def __init__(self) -> None:
        self.header = self.columns = list[str]()

    def rows(self, needed: Collection[str] | None = None) -> Iterator[Row]:
        return iter(())
