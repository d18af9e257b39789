"""What recognisers share that give each token a place among the frames: CTC, and transducers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, cast

import numpy as np

from qiln.engine.requests.pooled import PooledInput, PooledResult
from qiln.info import GraphInfo, Input
from qiln.llm.transcribe.alignment import starts_word
from qiln.llm.transcribe.recogniser import Window
from qiln.llm.transcribe.results import Segment, Word, segments_of
from qiln.llm.transcribe.settings import Settings
from qiln.progress import notice
from qiln.prompt import GivenRows
from qiln.runner import Floats
from qiln.tokenizer.detokenizer import Detokenizer


@dataclass(frozen=True, slots=True)
class TimedToken:
    token: int
    start: int  # in frames
    end: int
    logprob: float


def check_unsteered(settings: Settings, model: str) -> Settings:
    """Clients send a language or a prompt to any model, and the transcript is right without."""
    settings = replace(settings, temperature=settings.temperature or None)
    settings.refuse(model, "task", "temperature")
    if settings.language == "auto":
        settings = replace(settings, language=None)
    if given := [name for name in ("language", "prompt") if getattr(settings, name)]:
        notice(f"{model} writes what it hears, so {' and '.join(given)} cannot steer it")
    return settings


def rows_of(window: Window, request: Any) -> Floats:
    return cast(Floats, cast(PooledResult, window.run(request)).vector)


def ctc_scores(window: Window, graph: GraphInfo, inputs: Mapping[Input, Any]) -> Floats:
    """[frames, vocabulary]."""
    prompt = GivenRows.of(inputs)
    return rows_of(window, PooledInput(prompt, graph.width, window.adapter, np.asarray, graph.skip))


def ctc_tokens(scores: Floats, blank: int) -> list[TimedToken]:
    """Repeats are merged before blanks are dropped, so a blank keeps a doubled letter apart."""
    best = scores.argmax(axis=1)
    logprobs = -np.log(np.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1))
    edges = np.flatnonzero(np.diff(best, prepend=-1, append=-1)).tolist()
    return [
        TimedToken(int(best[start]), start, end, float(logprobs[start:end].max()))
        for start, end in pairwise(edges)
        if best[start] != blank
    ]


def timed_segments(window: Window, tokens: Sequence[TimedToken], seconds: float) -> list[Segment]:
    """`seconds` is the length of a frame."""
    detokenizer = Detokenizer(window.intake.tokenizer_for("transcribing"), ())
    texts, groups = [""], [list[TimedToken]()]
    for each in tokens:
        piece = detokenizer.push(each.token)
        if starts_word(texts[-1], piece):
            texts.append("")
            groups.append([])
        texts[-1] += piece
        if piece.strip():  # the space before a word may come long before it
            groups[-1].append(each)
    spoken = [(text, group) for text, group in zip(texts, groups, strict=True) if group]
    words = [
        Word(
            group[0].start * seconds,
            group[-1].end * seconds,
            " ".join(text.split()),
            sum(math.exp(each.logprob) for each in group) / len(group),
        )
        for text, group in spoken
    ]
    segments, left = [], (group for _, group in spoken)
    for segment in segments_of(words):
        own = [each for group in islice(left, len(segment.words)) for each in group]
        ids, logprobs = zip(*((each.token, each.logprob) for each in own), strict=True)
        mean = sum(logprobs) / len(own)
        segments.append(replace(segment, tokens=ids, logprobs=logprobs, avg_logprob=mean))
    return segments
