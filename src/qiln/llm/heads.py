"""Trained heads as adapters. They run on the engine's vectors, so any number share one encoder."""

import os

from qiln.adapters.head import PROBES, read_head
from qiln.engine.requests.request import LoadedAdapter
from qiln.errors import AdapterError
from qiln.llm.embed import EmbedJob
from qiln.llm.pooled import Pooler, tasks_of
from qiln.runner import BASE_MODEL, Floats


def probe_vectors(pooler: Pooler, owner: object) -> Floats:
    job = EmbedJob(pooler, PROBES, prompt="", truncate=True)
    return job.matrix(job.run(owner))


def load_head(source: str | os.PathLike[str], pooler: Pooler, owner: object) -> LoadedAdapter:
    head, info = read_head(source), pooler.info
    suits = "embed" in tasks_of(info, None) and head.weight.shape[1] == info.main.width
    if not (suits and head.fits(probe_vectors(pooler, owner))):
        raise AdapterError(
            f"the head {source} was trained on other vectors than {info.name} gives; load it onto "
            f"{head.settings.encoder} as that was then, with any config_overrides, or train again"
        )
    labels, pooling = len(head.settings.labels), head.pooling(info.pooling)
    return LoadedAdapter(BASE_MODEL, "", labels=labels, pooling=pooling, head=head.logits)
