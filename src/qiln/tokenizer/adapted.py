"""The tokenizer, chat template and stop tokens that a trainer saved beside an adapter."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qiln.checkpoint.files import read_json
from qiln.checkpoint.layout import GENERATION_CONFIG
from qiln.errors import AdapterError, CheckpointError, UnsupportedError
from qiln.info import ModelInfo
from qiln.lora import Adapter
from qiln.tokenizer import tokenizer as loading
from qiln.tokenizer.tokenizer import Tokenizer


def with_own_text(adapter: Adapter, base: Tokenizer | None, info: ModelInfo) -> Adapter:
    """Fills in `tokenizer` and `stop_ids`. Each stays None where the base model's will do."""
    if adapter.folder is None:
        return adapter
    size = adapter.vocab_size or info.vocab_size
    try:
        tokenizer = _own_tokenizer(adapter.folder, base)
        stop_ids = _stop_ids(adapter.folder, tokenizer, base, info.stop_ids)
    except (CheckpointError, UnsupportedError) as error:
        raise AdapterError(f"cannot load the adapter {adapter.folder}: {error}") from None
    stop_ids = tuple(token for token in dict.fromkeys(stop_ids) if 0 <= token < size)
    return replace(
        adapter, tokenizer=tokenizer, stop_ids=None if stop_ids == info.stop_ids else stop_ids
    )


def _own_tokenizer(folder: Path, base: Tokenizer | None) -> Tokenizer | None:
    own = loading.load_tokenizer(folder)
    if base is None:
        return own
    if own is None:  # there may still be a template, or a choice of special tokens
        config = read_json(folder / "tokenizer_config.json", optional=True)
        try:
            special, templates = loading._special_tokens(config), loading._templates(folder, config)
        except (TypeError, KeyError, ValueError) as error:
            raise CheckpointError("its chat template is damaged; save it again") from error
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


def _stop_ids(
    folder: Path, own: Tokenizer | None, base: Tokenizer | None, base_ids: Sequence[int]
) -> list[int]:
    """Its generation config wins over the base model's, and a new end token always stops."""
    listed = read_json(folder / GENERATION_CONFIG, optional=True).get("eos_token_id")
    ids = list(base_ids) if listed is None else listed if isinstance(listed, list) else [listed]
    if not all(type(token) is int for token in ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {listed!r}")
    if own and own.eos_id is not None:
        if listed is not None or base is None or own.eos_id != base.eos_id:
            ids.append(own.eos_id)
    return ids
