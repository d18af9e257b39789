"""Adapters that sentence-transformers saved: the base that they need, and their own pooling."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from qiln.adapters.reader import adapter_folder
from qiln.checkpoint.hub import Hub
from qiln.info import ModelInfo, PoolingInfo
from qiln.lora import Adapter


def own_pooling(adapter: Adapter, info: ModelInfo) -> PoolingInfo | None:
    if not _has_modules(adapter.folder):
        return None
    from qiln.models.adapter_pooling import live_pooling

    return live_pooling(adapter.folder, info)


def pooling_overrides(info: ModelInfo, adapters: Mapping[str, Any], hub: Hub) -> dict[str, Any]:
    """What the model must be compiled with, for its adapters to pool as they were trained to."""
    if info.pooling.labels or info.pooling.dense:
        return {}
    hub = replace(hub, revision=None)  # the revision is the base model's
    folders = [adapter_folder(source, hub) for source in adapters.values()]
    if not (all if info.generates else any)(map(_has_modules, folders)):
        return {}
    from qiln.models import adapter_pooling

    if info.generates:
        kind = adapter_pooling.saved_settings(folders[0]).get("pooling")
        return {"pooling": kind} if kind else {}
    poolings = filter(None, (adapter_pooling.own_pooling(folder, info) for folder in folders))
    served = (own.dense or adapter_pooling.graph_serves(own, info) for own in poolings)
    return {} if all(served) else adapter_pooling.BY_ADAPTER


def _has_modules(folder: Path | None) -> bool:
    """Spares other adapters the import of every family."""
    return folder is not None and any(
        (folder / name).exists() for name in ("modules.json", "config_sentence_transformers.json")
    )
