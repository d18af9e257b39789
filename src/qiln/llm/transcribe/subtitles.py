"""Segments as the cues of SRT and WebVTT."""

import re
from collections.abc import Iterable
from html import escape

from qiln.llm.transcribe.results import Segment

VTT_HEADER = "WEBVTT\n\n"
_ARROW = re.compile("-{2,}>")  # which marks a line of times


def srt(segments: Iterable[Segment], first: int = 1) -> str:
    # SRT has no escapes, and players take <b> and {\an8} for markup; a word joiner prevents that.
    inert = {ord("<"): "<\u2060", ord("{"): "{\u2060"}
    return "".join(
        f"{number}\n{_times(each, ',')}\n{_ARROW.sub('->', _line(each).translate(inert))}\n\n"
        for number, each in enumerate(segments, first)
    )


def vtt_cues(segments: Iterable[Segment]) -> str:
    return "".join(f"{_times(each, '.')}\n{escape(_line(each), False)}\n\n" for each in segments)


def vtt(segments: Iterable[Segment]) -> str:
    return VTT_HEADER + vtt_cues(segments)


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())  # an empty line would end the cue


def _times(segment: Segment, mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
