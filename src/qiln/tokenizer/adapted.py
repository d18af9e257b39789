"""The tokenizer, chat template and stop tokens that a trainer saved beside an adapter."""

import json
from dataclasses import replace
from pathlib import Path

from qiln.checkpoint.files import read_json
from qiln.checkpoint.layout import GENERATION_CONFIG
from qiln.checkpoint.source import eos_ids
from qiln.errors import AdapterError, CheckpointError, UnsupportedError
from qiln.info import ModelInfo
from qiln.lora import Adapter
from qiln.tokenizer.settings import read_settings, read_templates, special_tokens_in
from qiln.tokenizer.stop_tokens import stop_ids
from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer


def with_own_text(adapter: Adapter, base: Tokenizer | None, info: ModelInfo) -> Adapter:
    """Fills in `tokenizer` and `stop_ids`. Each stays None where the base model's will do."""
    if adapter.folder is None:
        return adapter
    size = adapter.vocab_size or info.vocab_size
    try:
        tokenizer = _own_tokenizer(adapter.folder, base)
        listed = _listed_stops(adapter.folder)
    except (CheckpointError, UnsupportedError) as error:
        raise AdapterError(f"cannot load the adapter {adapter.folder}: {error}") from None
    if listed is None:
        stops = stop_ids(info.stop_ids, tokenizer, size)
    else:
        stops = stop_ids(listed, tokenizer or base, size)
    return replace(
        adapter, tokenizer=tokenizer, stop_ids=None if {*stops} == {*info.stop_ids} else stops
    )


def require_base_text(adapter: Adapter, base: Tokenizer | None, info: ModelInfo) -> None:
    """An export holds one tokenizer for all of its adapters."""
    adapter = with_own_text(adapter, base, info)
    own: Tokenizer | None = adapter.tokenizer
    if base is None:
        return  # it takes and gives token ids
    differs = {
        "tokens": own and own.backend.get_vocab() != base.backend.get_vocab(),
        "chat template": own and own.templates != base.templates,
    }
    if parts := [part for part, is_own in differs.items() if is_own]:
        raise AdapterError(
            f"the adapter {adapter.folder} has its own {' and '.join(parts)}, but an export holds "
            "one tokenizer; load it live on the cpu target, or export with tokenizer= that folder"
        )
    if adapter.stop_ids is not None:
        stops = {"eos_token_id": list(adapter.stop_ids)}
        raise AdapterError(
            f"the adapter {adapter.folder} has its own stop tokens, but an export holds one list; "
            f"load it live on the cpu target, or export with config_overrides={stops}"
        )


def _own_tokenizer(folder: Path, base: Tokenizer | None) -> Tokenizer | None:
    own = load_tokenizer(folder)
    if base is None:
        return own
    if own is None:  # there may still be a template, or a choice of special tokens
        config = read_settings(folder)
        try:
            special, templates = special_tokens_in(config), read_templates(folder, config)
        except (TypeError, KeyError, ValueError) as error:
            raise CheckpointError("its chat template is damaged; save it again") from error
        added = read_json(folder / "added_tokens.json", optional=True)
        if any(base.backend.token_to_id(token) is None for token in (*added, *special.values())):
            raise CheckpointError("it adds tokens, but has no tokenizer.json; save its tokenizer")
        if not special and not templates:
            return None
        special, backend = {**base.special_tokens, **special}, base.backend
    else:
        special, templates = own.special_tokens, own.templates
        # Trainers save an unchanged tokenizer beside most adapters; one copy serves them all.
        backend = base.backend if _alike(own, base) else own.backend
    templates = templates or base.templates
    if backend is base.backend and (special, templates) == (base.special_tokens, base.templates):
        return None
    return Tokenizer(backend, special, templates)


def _alike(one: Tokenizer, other: Tokenizer) -> bool:
    first, second = one.backend.to_str(), other.backend.to_str()
    return bool(first == second or json.loads(first) == json.loads(second))


def _listed_stops(folder: Path) -> list[int] | None:
    listed = read_json(folder / GENERATION_CONFIG, optional=True).get("eos_token_id")
    return None if listed is None else eos_ids(listed, folder.name)
