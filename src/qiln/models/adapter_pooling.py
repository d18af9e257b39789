"""The pooling, prompts and limits that sentence-transformers saves beside an adapter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from qiln.checkpoint.hub import Hub, open_repository
from qiln.checkpoint.layout import pooling_files
from qiln.checkpoint.sentence import read_modules
from qiln.errors import AdapterError, CheckpointError, UnsupportedError
from qiln.info import ModelInfo, PoolingInfo
from qiln.models.config import Config
from qiln.models.pooling import folder_pooling, text_settings

BY_ADAPTER = {"pooling_by_adapter": True}  # the override that lets each request pool in its own way
_MERGE = "merge it into its model with sentence-transformers, and load that"


def saved_settings(folder: Path | None) -> dict[str, Any]:
    """Empty if that library did not save the adapter."""
    files = pooling_files(open_repository(folder, Hub()).files) if folder else ()
    return read_modules(folder, files)[0] if folder and files else {}


def own_pooling(folder: Path | None, info: ModelInfo) -> PoolingInfo | None:
    """None: it says nothing, and the model's applies."""
    try:
        if not (settings := saved_settings(folder)):
            return None
        saved = Config(settings, file=f"the adapter {folder}")
        saved.require("config_args")
        if "pooling" in settings or "unlisted" in settings:
            own = folder_pooling(saved, Config({})).info
        else:  # a cross-encoder, whose head is the model's or the adapter's
            texts = text_settings(saved, info.pooling.kind)
            names = "prompts", "default_prompt", "lower_case", "cuts_start"
            own = replace(info.pooling, **{name: getattr(texts, name) for name in names})
        longest = saved.optional_size("max_seq_length") or saved.optional_size("model_max_length")
    except (CheckpointError, UnsupportedError) as error:
        raise AdapterError(f"cannot load the adapter {folder}: {error}") from None
    return replace(own, longest=longest)


def graph_serves(own: PoolingInfo, info: ModelInfo) -> bool:
    """Whether the model's graph gives what that pooling needs. The engine can still normalise."""
    base = info.pooling
    if info.generates or (own.labels, own.dense) != (base.labels, base.dense):
        return False
    can_skip = base.skips_prompt or not own.skips_prompt or own.kind == "last"
    return info.main.result == "hidden" or (
        own.kind == base.kind and can_skip and own.normalized >= base.normalized
    )


def live_pooling(folder: Path | None, info: ModelInfo) -> PoolingInfo | None:
    own = own_pooling(folder, info)
    if own is None or graph_serves(own, info):
        return own
    advice = f"give it in adapters= as the model loads, or use config_overrides={BY_ADAPTER}"
    if info.generates:
        advice = "load the model with only such adapters, in adapters="
    elif own.dense or info.pooling.dense or info.pooling.labels:
        advice = _MERGE
    raise AdapterError(
        f"the adapter {folder} has its own pooling, dense layers or normalising (modules.json), "
        f"which {info.name} cannot do as it was loaded; {advice}"
    )


def require_base_pooling(folder: Path | None, info: ModelInfo) -> None:
    """An export holds one pooling for all of its adapters."""
    if (own := own_pooling(folder, info)) is None:
        return
    if info.generates or _effect(own, info) != _effect(info.pooling, info):
        overrides = {"sentence_transformers": saved_settings(folder)}
        raise AdapterError(
            f"the adapter {folder} has its own pooling, prompts or normalising (modules.json), but "
            f"an export holds one; load it live on the cpu target, or export with "
            f"config_overrides={overrides}"
        )


def _effect(pooling: PoolingInfo, info: ModelInfo) -> PoolingInfo:
    """Without empty prompts, which the library saves by itself."""
    prompts = tuple(sorted(pair for pair in pooling.prompts if pair[1]))
    longest = min(pooling.longest or info.trained_context, info.trained_context)
    return replace(pooling, prompts=prompts, longest=longest)
