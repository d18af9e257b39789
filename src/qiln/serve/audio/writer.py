"""Writes a transcript in each of OpenAI's formats, whole or as events."""

import math
from collections.abc import Sequence

from qiln.llm.transcribe import subtitles
from qiln.llm.transcribe.languages import NAMES
from qiln.llm.transcribe.results import Segment, Transcript, gap_between, joined
from qiln.serve.audio.form import Asked
from qiln.serve.bodies import JsonObject
from qiln.serve.reply import encode
from qiln.tokenizer.tokenizer import Tokenizer

_SEEKS_A_SECOND = 100


class TranscriptWriter:
    def __init__(self, asked: Asked, tokenizer: Tokenizer | None) -> None:
        self._asked, self._tokenizer = asked, tokenizer
        self._count, self._last = 0, ""  # of the segments that were sent

    @property
    def media_type(self) -> str:
        types = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
        kind = types.get(self._asked.format)
        return f"{kind}; charset=utf-8" if kind else "application/json"

    def whole(self, transcript: Transcript) -> str:
        if not self._asked.format.endswith("json"):
            return self._text(transcript) + "\n" * (self._asked.format == "text")
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        return encode({**self._fields(transcript), "usage": usage})

    def opening(self) -> str:
        return self._delta(subtitles.VTT_HEADER, ()) if self._asked.format == "vtt" else ""

    def events(self, segments: Sequence[Segment]) -> str:
        """A retry cannot unsend text, so these are of a window that has been accepted."""
        if not segments:
            return ""
        text = joined(each.text for each in segments)
        if self._asked.format == "srt":
            delta = subtitles.srt(segments, self._count + 1)
        elif self._asked.format == "vtt":
            delta = subtitles.vtt_cues(segments)
        else:
            delta = gap_between(self._last, text) + text
        self._count, self._last = self._count + len(segments), text
        return self._delta(delta, segments)

    def closing(self, transcript: Transcript) -> str:
        done = {"type": "transcript.text.done", **self._fields(transcript)}
        return f"data: {encode(done)}\n\ndata: [DONE]\n\n"

    def _delta(self, text: str, segments: Sequence[Segment]) -> str:
        delta = {"type": "transcript.text.delta", "delta": text, **self._logprobs(segments)}
        return f"data: {encode(delta)}\n\n"

    def _text(self, transcript: Transcript) -> str:
        write = {"srt": subtitles.srt, "vtt": subtitles.vtt}.get(self._asked.format)
        return write(transcript.segments) if write else transcript.text

    def _fields(self, transcript: Transcript) -> JsonObject:
        asked = self._asked
        fields = {"text": self._text(transcript), **self._logprobs(transcript.segments)}
        if transcript.notice:
            fields["notice"] = transcript.notice
        if asked.format != "verbose_json":
            return fields
        code = "en" if asked.settings["task"] == "translate" else transcript.language or ""
        fields |= {"task": asked.settings["task"], "language": NAMES.get(code, code)}
        fields["duration"] = transcript.duration
        fields["segments"] = [_segment(*each) for each in enumerate(transcript.segments)]
        if "word" in asked.granularities:
            fields["words"] = [
                {"word": each.text, "start": each.start, "end": each.end}
                for each in transcript.words
            ]
        return fields

    def _logprobs(self, segments: Sequence[Segment]) -> JsonObject:
        if not self._asked.logprobs or (tokenizer := self._tokenizer) is None:
            return {}

        def entry(token: int, logprob: float) -> JsonObject:
            text = tokenizer.decode([token])
            spelt = tokenizer.bytes_of(token) or text.encode()
            return {"token": text, "bytes": list(spelt), "logprob": logprob}

        pairs = (
            pair for each in segments for pair in zip(each.tokens, each.logprobs, strict=False)
        )
        return {"logprobs": [entry(*pair) for pair in pairs]}


def _segment(number: int, segment: Segment) -> JsonObject:
    names = ("start", "end", "tokens", "temperature", "avg_logprob", "compression_ratio")
    return {
        "id": number,
        "seek": round(segment.start * _SEEKS_A_SECOND),
        # Clients join these texts as they are, since OpenAI's begin with their space.
        "text": gap_between(segment.text[:1], segment.text) + segment.text,
        **{name: getattr(segment, name) for name in (*names, "no_speech_prob")},
    }
