"""Embeds a file's texts in order, in constant memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qiln.batch.batch import Batch
from qiln.batch.entry import Entry, Item
from qiln.batch.running import Outcomes, SaveEarly, in_order
from qiln.batch.settings import RunSettings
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
    def key() -> str:
        deciding = deciding_settings(batch, settings)
        return digest_of(["embed", RunSettings(batch.llm_arguments).key(), deciding])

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
    for item, outcome in in_order(items, start, BATCHES_AHEAD * llm.limits.max_chunks, None):
        if isinstance(outcome, Result):
            outcome = Embedding(empty.row(outcome), outcome.prompt_tokens)
        yield item, outcome
