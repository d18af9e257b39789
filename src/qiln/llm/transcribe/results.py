"""What a transcription gives. Times are seconds from the start of the recording."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import regex

# Scripts that put no space between words, and the punctuation that goes with them.
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\u3000-\u303f\u30fc\uff00-\uff65]"
)
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")
_PAUSE_SECONDS = 0.5
_LONGEST_SEGMENT_SECONDS = 7.0  # as subtitles go


@dataclass(frozen=True, slots=True)
class Word:
    start: float
    end: float
    text: str
    probability: float = 1.0


@dataclass(frozen=True, slots=True)
class Segment:
    start: float
    end: float
    text: str
    words: tuple[Word, ...] = ()  # with timestamps="word"
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # of each token
    # These four describe the whole window that the segment was decoded in.
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 1.0
    no_speech_prob: float = 0.0

    def moved(self, seconds: float, limit: float) -> "Segment":
        """Later by that much, but never beyond the limit."""

        def at(time: float) -> float:
            return round(min(time + seconds, limit), 3)

        words = tuple(replace(w, start=at(w.start), end=at(w.end)) for w in self.words)
        return replace(self, start=at(self.start), end=at(self.end), words=words)


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    language: str | None  # a code such as "en"; None if there was no speech, or the model has none
    duration: float
    segments: tuple[Segment, ...]
    notice: str | None = None  # why only a part of the file could be read

    @property
    def words(self) -> tuple[Word, ...]:
        return tuple(word for segment in self.segments for word in segment.words)


def is_unspaced(character: str) -> bool:
    return _UNSPACED.match(character) is not None


def gap_between(before: str, after: str) -> str:
    """A space, where the script has one."""
    return "" if not before or is_unspaced(before[-1]) or is_unspaced(after[:1]) else " "


def joined(texts: Iterable[str]) -> str:
    parts = [""]
    for text in filter(None, texts):
        parts.append(gap_between(parts[-1], text) + text)
    return "".join(parts)


def segments_of(words: Sequence[Word]) -> list[Segment]:
    """For a model that only times words: a segment ends at a pause, or with a sentence."""
    groups: list[list[Word]] = []
    for word in words:
        if (
            not groups
            or groups[-1][-1].text.endswith(_SENTENCE_ENDS)
            or word.start - groups[-1][-1].end >= _PAUSE_SECONDS
            or word.end - groups[-1][0].start > _LONGEST_SEGMENT_SECONDS
        ):
            groups.append([])
        groups[-1].append(word)
    return [
        Segment(group[0].start, group[-1].end, joined(word.text for word in group), tuple(group))
        for group in groups
    ]
