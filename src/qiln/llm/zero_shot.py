"""Classifying by labels that the caller names. Each kind of model scores them in its own way."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from reprlib import repr as brief
from typing import Any, Protocol

import numpy as np

from qiln.engine.requests.pooled import PooledInput
from qiln.engine.requests.request import LoadedAdapter
from qiln.errors import RequestError, UnsupportedError
from qiln.llm.classify import Classification, ClassifyJob, probabilities
from qiln.llm.embed import EmbedJob
from qiln.llm.pooled import BLOCK, Pooler, tasks_of, unit_length
from qiln.progress import warn
from qiln.runner import Floats
from qiln.series import as_inputs

MOST_LABELS = 1024
MOST_LABEL_CHARACTERS = 1024
_SIMILARITY_SCALE = 20  # sentence-transformers trains most embedders with it
_INDEPENDENT = "multi_label_classification"


@dataclass(frozen=True)
class Question:
    """What the caller asks of each text."""

    labels: tuple[str, ...]
    template: str | None
    multi_label: bool
    prompt: str | None
    prompt_name: str | None

    def __post_init__(self) -> None:
        template = self.template
        if template is not None and not (
            isinstance(template, str)
            and template.count("{}") == 1
            and len(template) <= MOST_LABEL_CHARACTERS
        ):
            raise RequestError(
                "hypothesis_template is a short text with one {} for the label, as in "
                f"'This is about {{}}.', not {brief(template)}"
            )
        if not isinstance(self.multi_label, bool):
            raise RequestError(f"multi_label must be True or False, not {brief(self.multi_label)}")

    @property
    def is_independent(self) -> bool:
        return self.multi_label or len(self.labels) == 1

    def hypotheses(self, default: str) -> list[str]:
        return [(self.template or default).replace("{}", label) for label in self.labels]


class Scorer(Protocol):
    """For one adapter, which it must not hold, or that could never be unloaded."""

    rows: int  # how many requests a text takes

    def inputs(
        self, text: str, adapter: LoadedAdapter | None, truncate: bool
    ) -> list[PooledInput]: ...

    def logits(self, rows: Sequence[Floats]) -> Floats: ...


class ZeroShotJob(ClassifyJob):
    def __init__(
        self,
        pooler: Pooler,
        texts: Any,
        adapters: Any = None,
        *,
        labels: Any,
        hypothesis_template: str | None = None,
        multi_label: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        **settings: Any,
    ) -> None:
        if settings.get("longest") is not None:
            raise RequestError(
                "with labels, texts are cut only at the context; give truncate alone"
            )
        names = _checked_labels(labels)
        self._question = Question(names, hypothesis_template, multi_label, prompt, prompt_name)
        self._scorers: dict[LoadedAdapter | None, Scorer] = {}
        self.block = max(BLOCK // len(names), 1)
        super().__init__(pooler, texts, adapters, **settings)

    def classified(self, rows: Iterable[Floats]) -> list[Classification]:
        labels, remaining, results = self._question.labels, iter(rows), []
        problem = _INDEPENDENT if self._question.is_independent else ""
        for scorer in map(self._scorers.__getitem__, self._adapters):
            logits = scorer.logits(list(islice(remaining, scorer.rows)))
            best = labels[int(logits.argmax())]
            probs = probabilities(logits, problem)
            results.append(Classification(best, logits, labels, probs, problem))
        return results

    def _adapter_named(self, name: str | None) -> LoadedAdapter | None:
        pooler, adapter = self._pooler, self._pooler.requests.adapters.get(name)
        # A file's rows and a server's requests ask the same question again and again.
        key = adapter or pooler.requests
        if (last := pooler.scorers.get(key)) is None or last[0] != self._question:
            last = pooler.scorers[key] = self._question, _scorer(pooler, name, self._question)
        self._scorers[adapter] = last[1]
        return adapter

    def _read(self, texts: list[Any], adapter: LoadedAdapter | None) -> Iterator[list[PooledInput]]:
        for text in texts:
            if not isinstance(text, str):
                raise RequestError(f"with labels, classify takes single texts, not {brief(text)}")
            yield self._scorers[adapter].inputs(text, adapter, self._truncate)


def classify_job(pooler: Pooler, texts: Any, adapters: Any = None, **settings: Any) -> ClassifyJob:
    """By the model's own labels, unless the settings name others."""
    if settings.get("labels") is not None:
        return ZeroShotJob(pooler, texts, adapters, **settings)
    settings.pop("labels", None)
    for name in ("hypothesis_template", "multi_label"):
        if settings.pop(name, None):
            raise RequestError(f"{name} needs labels to choose from; give them, or leave it out")
    return ClassifyJob(pooler, texts, adapters, **settings)


def _checked_labels(given: Any) -> tuple[str, ...]:
    given = as_inputs("labels", given)
    labels = () if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
        raise RequestError(f"labels is a list of texts, none of them empty, not {brief(given)}")
    if len(labels) > MOST_LABELS or max(map(len, labels)) > MOST_LABEL_CHARACTERS:
        raise RequestError(
            f"give at most {MOST_LABELS} labels, of at most {MOST_LABEL_CHARACTERS} characters; "
            "for more, train a head with `qiln train`"
        )
    if len(set(labels)) < len(labels):
        twice = next(label for label in labels if labels.count(label) > 1)
        raise RequestError(f"the label {twice!r} is given twice; give each once")
    return tuple(map(str, labels))


def _scorer(pooler: Pooler, name: str | None, question: Question) -> Scorer:
    works = tasks_of(pooler.info, pooler.requests.adapters.get(name))
    if "classify" in works:
        return _Entailment(pooler, pooler.adapter_for("classify", name), question)
    if "embed" not in works and ("chat" not in works or pooler.info.source):
        raise UnsupportedError(
            f"{pooler.info.name} cannot choose among labels; use {' or '.join(works)}"
        )
    if question.is_independent:
        raise RequestError(
            f"{pooler.info.name} can only choose among two or more labels; for one label or "
            "multi_label, use an entailment model, such as facebook/bart-large-mnli"
        )
    if "embed" in works:
        return _Similarity(pooler, name, question)
    from qiln.llm.label_replies import ReplyScorer

    if question.template is not None or question.prompt_name is not None:
        raise RequestError(
            f"{pooler.info.name} generates, so it takes no hypothesis_template or prompt_name; "
            "give your own instruction as prompt"
        )
    return ReplyScorer(pooler, name, question.labels, question.prompt)


class _Entailment:
    """Whether the text implies that it has the label, as in transformers' pipeline."""

    def __init__(self, pooler: Pooler, adapter: LoadedAdapter | None, question: Question) -> None:
        self._pooler, self._is_independent = pooler, question.is_independent
        self._prompt = pooler.prompt(question.prompt, question.prompt_name, adapter)
        self._hypotheses = question.hypotheses("This example is {}.")
        self.rows = len(self._hypotheses)
        pooling, name = pooler.pooling_of(adapter), pooler.info.name
        own, named = pooling.labels, pooling.entailment
        self._entails = -1 if named is None else named
        self._contradicts = -1 if self._entails == 0 else 0
        if named is None:
            is_unnamed = all(label.startswith("LABEL_") for label in own)
            if not is_unnamed or (len(own) == 1 and self._is_independent):
                raise UnsupportedError(
                    f"{name} has labels of its own, {brief(own)}, and none is entailment; leave "
                    "labels out, or use an entailment model, an embedder or a chat model"
                )
            warn(f"{name} does not name its labels, so the last is taken to mean entailment")
        pairs = [("", each) for each in self._hypotheses]
        reader = pooler.reader(adapter)
        longest = max(len(each.tokens) for each in reader.read(pairs, "", True, True))
        # Truncation cuts the longer of a pair, which must then be the text.
        self._may_truncate = 2 * longest <= reader.limit

    def inputs(self, text: str, adapter: LoadedAdapter | None, truncate: bool) -> list[PooledInput]:
        reader, pairs = self._pooler.reader(adapter), [(text, h) for h in self._hypotheses]
        try:
            prompts = list(reader.read(pairs, self._prompt, truncate and self._may_truncate, True))
        except RequestError as error:
            if truncate and not self._may_truncate:
                error.args = ("a label takes over half the context; shorten it, or the text",)
            raise
        return [self._pooler.input_of(prompt, adapter) for prompt in prompts]

    def logits(self, rows: Sequence[Floats]) -> Floats:
        scores = np.stack(rows)
        against = scores[:, self._contradicts] if self._is_independent else np.float32(0)
        return np.asarray(scores[:, self._entails] - against)


class _Similarity:
    rows = 1

    def __init__(self, pooler: Pooler, name: str | None, question: Question) -> None:
        self._pooler, adapter = pooler, pooler.adapter_for("embed", name)
        self._prompt = pooler.prompt(question.prompt, question.prompt_name, adapter)
        try:
            job = EmbedJob(pooler, question.hypotheses("{}"), name, prompt=self._prompt)
        except RequestError as error:
            raise type(error)(str(error).replace("texts[", "labels[", 1)) from None
        self._labels = np.stack([unit_length(row) for row in job.run(self)])

    def inputs(self, text: str, adapter: LoadedAdapter | None, truncate: bool) -> list[PooledInput]:
        (prompt,) = self._pooler.reader(adapter).read([text], self._prompt, truncate, False)
        return [self._pooler.input_of(prompt, adapter)]

    def logits(self, rows: Sequence[Floats]) -> Floats:
        vector = unit_length(rows[0][: self._labels.shape[1]])
        cosines = np.multiply(self._labels, vector, dtype=np.float64).sum(axis=1)
        return np.asarray(_SIMILARITY_SCALE * cosines, np.float32)
