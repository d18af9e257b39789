"""Labelling the tokens of texts of any length, and joining them into entities.

The rules are those of transformers' token-classification pipeline.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from reprlib import repr as brief
from typing import Any

import numpy as np

from qiln.engine.requests.pooled import PooledInput
from qiln.engine.requests.request import LoadedAdapter
from qiln.errors import RequestError
from qiln.inputs import whole_number
from qiln.llm.pooled import PooledJob, Pooler
from qiln.llm.windows import Window, Windows
from qiln.runner import Floats

AGGREGATIONS = ("simple", "first", "max", "average")
_OUTSIDE = "O"
_USUAL_STRIDE = 128


@dataclass(frozen=True)
class Entity:
    label: str  # without its B- or I-
    text: str
    score: float  # the mean probability of its words, or of its tokens
    start: int  # in characters
    end: int


class TagJob(PooledJob):
    task = "tag"

    def __init__(
        self,
        pooler: Pooler,
        texts: Any,
        adapters: Any = None,
        *,
        aggregation: str | None = None,
        stride: int | None = None,
        **others: Any,
    ) -> None:
        for name in others:
            raise RequestError(f"tag takes aggregation and stride, but not {name}; leave it out")
        if aggregation not in (None, *AGGREGATIONS):
            choices = ", ".join(AGGREGATIONS)
            raise RequestError(f"aggregation is one of {choices}, not {brief(aggregation)}")
        self._aggregation, self._stride = aggregation, stride
        super().__init__(pooler, texts, adapters)

    def tagged(self, rows: Iterable[Floats]) -> list[list[Entity]]:
        """`rows` has a matrix for each window of each text."""
        remaining, results = iter(rows), []
        for text, adapter in zip(self.texts, self._adapters, strict=True):
            assert isinstance(text, str)
            windows, labels = self._windows(text, adapter), self._pooler.pooling_of(adapter).labels
            # Only WordPiece says where words end; spaces would join a name to the comma after it.
            usual = "first" if self._cutter(adapter).marks_pieces else "simple"
            found = [
                entity
                for window, logits in zip(windows, islice(remaining, len(windows)), strict=True)
                for entity in _entities(text, window, logits, labels, self._aggregation or usual)
            ]
            results.append(_without_overlaps(found) if len(windows) > 1 else found)
        return results

    def _adapter_named(self, name: str | None) -> LoadedAdapter | None:
        adapter = super()._adapter_named(name)
        self._stride_for(adapter)
        return adapter

    def _cutter(self, adapter: LoadedAdapter | None) -> Windows:
        return Windows(self._pooler.reader(adapter))

    def _stride_for(self, adapter: LoadedAdapter | None) -> int:
        room = self._cutter(adapter).room
        if self._stride is None:
            return min(_USUAL_STRIDE, room // 4)
        return whole_number("stride", self._stride, RequestError, 0, room * 3 // 4)

    def _windows(self, text: str, adapter: LoadedAdapter | None) -> list[Window]:
        return self._cutter(adapter).cut(text, self._stride_for(adapter))

    def _read(self, texts: list[Any], adapter: LoadedAdapter | None) -> Iterator[list[PooledInput]]:
        width = len(self._pooler.pooling_of(adapter).labels)
        for text in texts:
            if not isinstance(text, str):
                raise RequestError(f"tag takes single texts, not {brief(text)}")
            windows = self._windows(text, adapter)
            yield [PooledInput(each.prompt, width, adapter, np.asarray, 0) for each in windows]


def _entities(
    text: str, window: Window, logits: Floats, labels: Sequence[str], aggregation: str
) -> Iterator[Entity]:
    pieces = window.pieces
    scores = logits[window.first : window.first + len(pieces)].astype(np.float64)
    probs = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    by_words = aggregation != "simple"
    edges = [n for n, piece in enumerate(pieces) if not (n and by_words and piece.continues)]
    words = list(pairwise([*edges, len(pieces)]))
    of_words = [_word_probs(probs[first:stop], aggregation) for first, stop in words]
    names = [labels[int(each.argmax())] for each in of_words]
    kinds = [name[2:] if name.startswith(("B-", "I-")) else name for name in names]
    edges = [
        n for n, name in enumerate(names) if not n or name[:2] == "B-" or kinds[n] != kinds[n - 1]
    ]
    for first, stop in pairwise([*edges, len(words)]):
        start, end = pieces[words[first][0]].start, pieces[words[stop - 1][1] - 1].end
        found = text[start:end].lstrip()  # some tokenizers count the space before a word
        if kinds[first] != _OUTSIDE and found:
            score = float(np.mean([each.max() for each in of_words[first:stop]]))
            yield Entity(kinds[first], found, score, end - len(found), end)


def _word_probs(pieces: Any, aggregation: str) -> Any:
    if aggregation == "average":
        return pieces.mean(axis=0)
    return pieces[pieces.max(axis=1).argmax() if aggregation == "max" else 0]


def _without_overlaps(entities: Iterable[Entity]) -> list[Entity]:
    """Where windows disagree, the longer entity wins, and then the surer."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda each: each.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept
