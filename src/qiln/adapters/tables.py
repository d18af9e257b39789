"""An adapter's own embedding and head: saved tables, added tokens, trained tokens, classifiers."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field

import numpy as np

from qiln.adapters.config import LoraSettings
from qiln.adapters.fingerprint import has_fingerprint
from qiln.adapters.places import Places
from qiln.adapters.tensors import WRONG_BASE, Array, Module, checked_copy, require_floats
from qiln.errors import AdapterError
from qiln.info import Site
from qiln.lora import OwnWeights

_CLASSIFIER = "score"  # takes the place of the head in transformers' decoders that classify


@dataclass(frozen=True)
class _Table:
    """What an adapter holds for the embedding or the head. Its rows are tokens, or labels."""

    saved: Array | None = None
    indices: tuple[int, ...] = ()
    tokens: Array | None = None  # the trained rows at `indices`


@dataclass
class Tables:
    own: dict[str, OwnWeights] = field(default_factory=dict)  # by site
    features: list[str] = field(default_factory=list)
    vocab_size: int | None = None
    labels: int | None = None


def fit_tables(
    settings: LoraSettings, modules: MutableMapping[str, Module], places: Places
) -> Tables:
    """Takes the tensors that it uses out of `modules`."""
    fitted, embedding, head = Tables(), places.embedding, places.head
    if embedding is None:
        return fitted
    if head and (settings.classifies or not places.info.generates):
        _fit_classifier(fitted, modules, places, head)
        head = None
    sites = [embedding, head] if head else [embedding]
    found = [modules.get(places.path_of(site)) or Module(site.module) for site in sites]
    tables = _read_tables(settings, found, places.tied and head is not None)
    for module in found:
        for part in ("weight", "copy weight", "original weight", "tokens"):
            module.parts.pop(part, None)

    sizes = [len(table.saved) for table in tables if table.saved is not None]
    if len(set(sizes)) > 1:
        raise AdapterError(
            f"its embedding has {sizes[0]} tokens and its head {sizes[1]}; save it again"
        )
    indices = [index for table in tables for index in table.indices]
    size = sizes[0] if sizes else max(embedding.inputs, max(indices, default=0) + 1)
    if size != embedding.inputs:
        fitted.vocab_size = size
        fitted.features.append(f"a changed or added vocabulary ({size} tokens)")
    if indices:
        fitted.features.append("trained tokens (trainable_token_indices)")
    made: dict[tuple[int, int, bool], OwnWeights] = {}  # a tied pair is held once
    for site, table in zip(sites, tables, strict=True):
        unchanged = _is_unchanged(site, table)
        key = id(table.saved), id(table.tokens), unchanged
        own = made[key] = made.get(key) or _own_rows(site, table, size, unchanged)
        if own.size or own.rows is not None:
            fitted.own[site.name] = own
        if not unchanged:
            fitted.features.append(f"a copy of {site.module} that differs (as in modules_to_save)")
    return fitted


def _fit_classifier(
    fitted: Tables, modules: MutableMapping[str, Module], places: Places, head: Site
) -> None:
    path = places.path_of(head)
    if _CLASSIFIER in modules and _CLASSIFIER not in places:
        modules[path] = modules.pop(_CLASSIFIER)
    module = modules.get(path)
    if module is None or (weight := module.trained("weight")) is None:
        if not places.info.generates:
            return  # the model's own head serves
        raise AdapterError(
            f"its task_type is SEQ_CLS, but it has no {_CLASSIFIER}.weight; save it again"
        )
    rows = checked_copy(f"{module.path}.weight", weight)
    _require_width(head, rows)
    if module.trained("bias") is None:
        module.parts["bias"] = np.zeros(len(rows), np.float32)  # in place of the base model's
    for part in ("weight", "copy weight", "original weight"):
        module.parts.pop(part, None)
    fitted.own[head.name] = OwnWeights(len(rows), np.arange(len(rows)), rows)
    fitted.labels = len(rows)
    fitted.features.append("a classifier (modules_to_save)")


def _read_tables(settings: LoraSettings, modules: list[Module], tied: bool) -> list[_Table]:
    """Follows PEFT's loading, in which a tied table is one tensor unless a module was copied."""
    copied = [settings.saves(m.path) or "original weight" in m.parts for m in modules]
    if tied and settings.tied and any(copied):
        copied = [True] * len(modules)
    saved = [module.trained("weight") for module in modules]
    for module, is_copied, table in zip(modules, copied, saved, strict=True):
        if table is not None:
            require_floats(f"{module.path}.weight", table, 2)
        elif is_copied:
            raise missing_copy(module.path)
    if tied:
        bases = [
            module.parts.get("original weight") if is_copied else table
            for module, is_copied, table in zip(modules, copied, saved, strict=True)
        ]
        shared = next((table for table in reversed(bases) if table is not None), None)
        if shared is not None:
            require_floats("the embedding", shared, 2)
        saved = [own if is_copied else shared for own, is_copied in zip(saved, copied, strict=True)]
    tables: list[_Table] = []
    for module, table in zip(modules, saved, strict=True):
        indices = settings.tokens_of(module.path, is_embedding=not tables)
        tokens = module.parts.get("tokens")
        if tied and tables and tables[0].indices and indices in ((), tables[0].indices):
            indices, tokens = tables[0].indices, tables[0].tokens
        elif tokens is not None:
            tokens = checked_copy(f"{module.path}.trainable_tokens_delta", tokens)
        if len(indices) != (count := 0 if tokens is None else len(tokens)):
            raise AdapterError(
                f"its trainable_token_indices names {len(indices)} tokens of {module.path}, but it "
                f"has weights for {count}; use the config that was saved with these tensors"
            )
        tables.append(_Table(table, indices, tokens if indices else None))
    return tables


def missing_copy(path: str) -> AdapterError:
    return AdapterError(
        f"its modules_to_save names {path}, but it has no weights for it; save it again"
    )


def _base_rows(site: Site) -> int:
    return site.inputs if site.embedding else site.module_outputs


def _is_unchanged(site: Site, table: _Table) -> bool:
    """PEFT saves a whole table if it is a target or was resized, trained or not."""
    return table.saved is None or has_fingerprint(table.saved[: _base_rows(site)], site.fingerprint)


def _require_width(site: Site, rows: Array) -> None:
    width = site.module_outputs if site.embedding else site.inputs
    if rows.shape[1] != width or not len(rows):
        raise AdapterError(
            f"its {site.module} is {list(rows.shape)}, but this model's rows have {width} values; "
            f"{WRONG_BASE}"
        )


def _own_rows(site: Site, table: _Table, size: int, unchanged: bool) -> OwnWeights:
    base = _base_rows(site)
    for given in (table.saved, table.tokens):
        if given is not None:
            _require_width(site, given)
    if table.indices and max(table.indices) >= size:
        raise AdapterError(
            f"it trains token {max(table.indices)}, but its {site.module} has only {size}; "
            "use the config that was saved with these tensors"
        )
    indices, rows = np.arange(0), None
    if table.saved is not None and (first := base if unchanged else 0) < size:
        indices = np.arange(first, size)
        rows = checked_copy(f"{site.module}.weight", table.saved[first:])
    if table.tokens is not None:
        if rows is None:
            indices, rows = np.array(table.indices), table.tokens
        else:
            kept = ~np.isin(indices, table.indices)
            kind = rows.dtype if rows.dtype == table.tokens.dtype else np.float32
            indices = np.concatenate([indices[kept], table.indices])
            rows = np.concatenate([rows[kept].astype(kind), table.tokens.astype(kind)])
    if len(np.unique(indices[indices >= base])) < size - base:
        raise AdapterError(
            f"it has added tokens, but {site.module} lacks weights for some of them; train with "
            "that module in modules_to_save, or save with save_embedding_layers=True"
        )
    return OwnWeights(size if size != base else 0, None if rows is None else indices, rows)
