"""Classifies or tags a file's texts in order, in constant memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from qiln.batch.batch import Batch
from qiln.batch.embedding import NO_SAMPLING, deciding_settings
from qiln.batch.entry import Entry, Item
from qiln.batch.records import Outcome
from qiln.batch.running import Outcomes, SaveEarly, in_order
from qiln.batch.tables.results import ResultFields
from qiln.errors import QilnError, RequestError
from qiln.llm.classify import ClassifyJob
from qiln.llm.model import LLM
from qiln.llm.pooled import PooledJob
from qiln.llm.requests import BATCHES_AHEAD
from qiln.llm.tag import Entity, TagJob
from qiln.llm.zero_shot import classify_job
from qiln.runner import Floats
from qiln.store.digests import digest_of

Job = TypeVar("Job", bound=PooledJob)

CLASSIFIED = ResultFields({"label": "string", "confidence": "number"}, ["scores"])
TAGGED = ResultFields({"entities": "other"})
_DIGITS = 6
_SEVERAL_ANSWERS = ("multi_label_classification", "regression")


@dataclass(frozen=True)
class Labelled:
    label: str
    confidence: float | None  # a regression has none
    scores: dict[str, float] | None  # of every label, where one label does not say it all


@dataclass(frozen=True)
class Tagged:
    entities: list[Entity]


def remaining_rows(batch: Batch, kind: ResultFields, settings: Mapping[str, Any]) -> Iterator[Item]:
    def key(model: str) -> str:
        return digest_of([list(kind.always), model, deciding_settings(batch, settings)])

    return batch.remaining(batch.read(kind, sampling=NO_SAMPLING, raw=True), key)


def classify_in_order(
    llm: LLM, items: Iterable[Item], save_early: SaveEarly | None, *, settings: Mapping[str, Any]
) -> Outcomes:
    """`settings` are the keywords of `LLM.classify`, and `scores`."""
    keywords = {name: value for name, value in settings.items() if name != "scores"}

    def outcome(job: ClassifyJob, rows: list[Floats]) -> Labelled:
        (result,) = job.classified(rows)
        probs = [round(prob, _DIGITS) for prob in result.probs.tolist()]
        confidence = None if result.problem_type == "regression" else max(probs)
        wanted = settings.get("scores") or result.problem_type in _SEVERAL_ANSWERS
        scores = dict(zip(result.labels, probs, strict=True)) if wanted else None
        return Labelled(result.label, confidence, scores)

    make = partial(classify_job, llm.pooler, **keywords)
    return _in_order(llm, items, make, outcome, len(keywords.get("labels", [""])))


def tag_in_order(
    llm: LLM, items: Iterable[Item], save_early: SaveEarly | None, *, settings: Mapping[str, Any]
) -> Outcomes:
    make = partial(TagJob, llm.pooler, **settings)
    return _in_order(llm, items, make, lambda job, rows: Tagged(job.tagged(rows)[0]), 1)


def _in_order(
    llm: LLM,
    items: Iterable[Item],
    make: Callable[[list[Any], str | None], Job],
    outcome: Callable[[Job, list[Floats]], Outcome],
    requests_each: int,
) -> Outcomes:
    _try_settings(llm, make)

    def start(entry: Entry) -> _Running:
        if entry.sampling != NO_SAMPLING or entry.chat:
            raise RequestError('a line to label has only "prompt", "adapter" and "id"')
        job = make([entry.prompt], entry.adapter)
        return _Running(job, llm, partial(outcome, job))

    ahead = max(BATCHES_AHEAD // requests_each, 1) * llm.limits.max_chunks
    # Texts finish nearly in the order in which they start, so none is saved early.
    return in_order(items, start, ahead, None)


def _try_settings(llm: LLM, make: Callable[[list[Any], str | None], PooledJob]) -> None:
    """Settings that suit neither the model nor any adapter fail the run, and not each row."""
    refusals = []
    for adapter in (*llm.adapters, None):
        try:
            make([], adapter)
            return
        except QilnError as error:
            refusals.append(error)
    raise refusals[0]


class _Running:
    """All the requests of one text."""

    def __init__(
        self, job: PooledJob, llm: LLM, outcome: Callable[[list[Floats]], Outcome]
    ) -> None:
        self._job, self._generations, self._outcome = job, job.submit(llm), outcome

    def unread(self) -> int:
        return all(each.unread() for each in self._generations)

    def result(self) -> Outcome:
        return self._outcome([self._job.row(each.result()) for each in self._generations])
