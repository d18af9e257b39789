"""Embeds a file's texts or pictures in order, in constant memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qiln.batch.batch import Batch
from qiln.batch.entry import Entry, Item
from qiln.batch.pictures import ROWS_AHEAD, with_parts
from qiln.batch.running import Outcomes, SaveEarly, in_order
from qiln.batch.tables.results import EMBEDDED
from qiln.engine.generation import Generation
from qiln.engine.results import Result
from qiln.engine.sampling.settings import Sampling
from qiln.errors import RequestError
from qiln.llm.embed import EmbedJob
from qiln.llm.model import LLM
from qiln.llm.requests import BATCHES_AHEAD
from qiln.runner import Floats
from qiln.store.digests import digest_of

NO_SAMPLING = Sampling()


@dataclass(frozen=True, eq=False)
class Embedding:
    embedding: Floats
    prompt_tokens: int


def remaining_texts(batch: Batch, settings: Mapping[str, Any]) -> Iterator[Item]:
    def key(model: str) -> str:
        return digest_of(["embed", model, deciding_settings(batch, settings)])

    return batch.remaining(batch.read(EMBEDDED, sampling=NO_SAMPLING, raw=True), key)


def deciding_settings(batch: Batch, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`truncate` changes no text that fits, so refused lines can be tried again with it.

    Where a text is cut does depend on the context, so that takes its place.
    """
    return {**settings, "truncate": settings.get("truncate") and batch.llm_arguments.get("ctx_len")}


def embed_in_order(
    llm: LLM, items: Iterable[Item], save_early: SaveEarly | None, *, settings: Mapping[str, Any]
) -> Outcomes:
    """`settings` are the keywords of `LLM.embed`. A wrong one fails the run, not each line."""
    empty = EmbedJob(llm.pooler, [], **settings)

    def start(entry: Entry) -> Generation:
        if entry.sampling != NO_SAMPLING or entry.chat:
            raise RequestError('a line to embed has only "prompt", "adapter" and "id"')
        job = EmbedJob(llm.pooler, [entry.prompt], entry.adapter, **settings)
        return job.submit(llm)[0]

    # Texts finish in the order in which they start, so none is held for an earlier one.
    outcomes = in_order(items, start, BATCHES_AHEAD * llm.limits.max_chunks, None)
    return _with_vectors(outcomes, empty.row)


def embed_pictures_in_order(
    llm: LLM, items: Iterable[Item], save_early: SaveEarly | None, *, settings: Mapping[str, Any]
) -> Outcomes:
    from qiln.llm.embed_pictures import PictureEmbedder

    embedder = PictureEmbedder(llm.pooler, **settings)

    def start(entry: Entry) -> Generation:
        parts: list[dict[str, Any]] = []
        with_parts(entry.prompt, parts.append)
        if len(parts) != 1:
            raise RequestError(f"it has {len(parts)} pictures; give each a row of its own")
        return embedder.submit(parts[0]["image"], entry.adapter, llm)

    return _with_vectors(in_order(items, start, ROWS_AHEAD, None), embedder.row)


def _with_vectors(outcomes: Outcomes, row: Callable[[Result], Floats]) -> Outcomes:
    for item, outcome in outcomes:
        if isinstance(outcome, Result):
            outcome = Embedding(row(outcome), outcome.prompt_tokens)
        yield item, outcome
