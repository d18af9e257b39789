"""Fits a classifier's head to an embedder's vectors, and scores it on rows that it did not see."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qiln.adapters.head import Head, HeadSettings
from qiln.batch.tables.table import folded
from qiln.checkpoint.hub import Hub
from qiln.errors import RequestError
from qiln.llm import LLM
from qiln.llm.embed import EmbedJob
from qiln.llm.heads import probe_vectors
from qiln.pipeline import content_key
from qiln.progress import notice, track, warn
from qiln.runner import Floats
from qiln.training.examples import Example, label_counts
from qiln.training.folder import TrainingFolder, portable_name
from qiln.training.logistic import Classes, Features, calibrate, fit
from qiln.training.scores import Scores, score

FOLDS = 5
ENOUGH_HELD_OUT = 2000  # no further fold is run once so many rows have been scored
LEAST_EXAMPLES = 5  # different texts, for each of at least two labels
MOST_LABELS = 4096
_PENALTIES = (3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_ALWAYS_TRIED = 4


@dataclass(frozen=True)
class Fitted:
    weight: Floats
    bias: Floats
    penalty: float
    held_out: Classes  # the rows that were scored by a fit to the others
    logits: Floats  # of those, calibrated


def require_enough(examples: Sequence[Example]) -> None:
    distinct = Counter(label for _, label in {(folded(x.text), x.answer) for x in examples})
    counts = f"the {len(examples)} rows have: {label_counts(x.answer for x in examples)}"
    if len(distinct) < 2:
        raise RequestError(f"a classifier needs two labels or more, and {counts}")
    alone = [label for label, count in distinct.items() if count == 1]
    if sum(count >= LEAST_EXAMPLES for count in distinct.values()) < 2:
        raise RequestError(
            f"too few rows: two labels need {LEAST_EXAMPLES} different texts each, and {counts}; "
            "add some, or use `qiln classify --labels`, which needs none"
        )
    if len(distinct) > MOST_LABELS or 2 * len(alone) > len(examples):
        raise RequestError(
            f"{len(distinct)} labels are too many, when {counts}; check --label-column"
        )
    if alone:
        warn(
            f"these labels have one text each, and cannot be scored: {label_counts(sorted(alone))}"
        )


def train_head(
    examples: Sequence[Example],
    llm_arguments: Mapping[str, Any],
    folder: TrainingFolder,
    prompt: str | None = None,
    prompt_name: str | None = None,
    seed: int = 0,
) -> Scores:
    labels = tuple(sorted({each.answer for each in examples}))
    numbers = {label: number for number, label in enumerate(labels)}
    classes = np.array([numbers[each.answer] for each in examples])
    texts = [each.text for each in examples]
    with LLM(**llm_arguments) as llm:
        llm.pooler.adapter_for("embed", None)
        prompt = llm.pooler.prompt(prompt, prompt_name, None)
        vectors, probes = _vectors(llm, texts, prompt), probe_vectors(llm.pooler, llm)
    fitted = fit_head(vectors, classes, assign_folds(texts, classes, seed))
    # An embedder may cut its vectors, and the head meets them whole.
    weight = np.pad(fitted.weight, [(0, 0), (0, llm.info.main.width - vectors.shape[1])])
    model = os.fspath(llm_arguments["model"])
    key = content_key(model, Hub.among(llm_arguments))
    settings = HeadSettings(portable_name(model), key, labels, prompt)
    folder.publish(Head(settings, weight, fitted.bias, probes).save)
    return score(labels, classes, fitted.held_out, fitted.logits, fitted.penalty)


def assign_folds(texts: Sequence[str], classes: Classes, seed: int) -> Classes:
    """Deals each label's texts out in turn. -1 is for a label's only text, which is never held out.

    Copies of a text stay together, or the score would count rows that the fit had seen.
    """
    keys = list(map(folded, texts))
    class_of = dict(zip(keys, classes.tolist(), strict=True))
    distinct, sizes = list(class_of), Counter(class_of.values())
    shuffled = (distinct[n] for n in np.random.default_rng(seed).permutation(len(distinct)))
    dealt = enumerate(sorted(shuffled, key=class_of.__getitem__))
    folds = {key: n % FOLDS if sizes[class_of[key]] > 1 else -1 for n, key in dealt}
    return np.array([folds[key] for key in keys])


def fit_head(vectors: Floats, classes: Classes, folds: Classes) -> Fitted:
    """Goes from strong penalties to weak ones, each fit starting from the one before."""
    features, parts = Features(vectors), list[Classes]()
    for fold in range(FOLDS):
        if sum(map(len, parts)) < ENOUGH_HELD_OUT and fold in folds:
            parts.append(np.flatnonzero(folds == fold))
    if not parts:
        raise RequestError("too few texts differ to hold any out; add more")
    rows, held_out = features.rows, np.concatenate(parts)
    weights = [np.zeros((classes.max() + 1, rows.shape[1]), np.float32)] * len(parts)
    tried = []
    for penalty in track(_PENALTIES, "fitting"):
        weights = [
            fit(np.delete(rows, part, 0), np.delete(classes, part), features.variances, penalty, w)
            for part, w in zip(parts, weights, strict=True)
        ]
        logits = np.concatenate([rows[part] @ w.T for part, w in zip(parts, weights, strict=True)])
        factor, loss = calibrate(logits, classes[held_out])
        tried.append((loss, penalty, factor, logits, np.mean(weights, axis=0)))
        if len(tried) >= _ALWAYS_TRIED and loss > tried[-2][0]:
            break
    _, penalty, factor, logits, start = min(tried, key=lambda each: each[0])
    final = fit(rows, classes, features.variances, penalty, start)
    return Fitted(*features.on_vectors(final * factor), penalty, held_out, logits * factor)


def _vectors(llm: LLM, texts: Sequence[str], prompt: str) -> Floats:
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    job = EmbedJob(llm.pooler, list(places), prompt=prompt, truncate=True)
    if job.filling:
        notice(
            f"{job.filling} texts fill the {llm.ctx_len} tokens that {llm.info.name} takes, "
            "and are cut there; give `qiln classify` --truncate for such texts"
        )
    vectors = job.matrix(track(job.run(llm), "embedding", len(job)))
    return vectors[[places[text] for text in texts]]
