"""Reads a PEFT LoRA adapter from a folder, the hub or memory, without peft or torch."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.adapters.config import MERGE_ADVICE, parse_settings
from qiln.adapters.fit import fit_adapter
from qiln.adapters.places import Places
from qiln.checkpoint.files import read_json
from qiln.checkpoint.hub import Hub, locate, open_repository
from qiln.checkpoint.layout import (
    CONFIG,
    GENERATION_CONFIG,
    is_head,
    pooling_files,
    tokenizer_files,
)
from qiln.checkpoint.weights import read_safetensors
from qiln.errors import AdapterError, CheckpointError, QilnError, UnsupportedError
from qiln.info import ModelInfo
from qiln.lora import Adapter
from qiln.progress import notice
from qiln.store.cache import Cache
from qiln.store.digests import digest_of, file_digest
from qiln.tensor import Tensor

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
MAX_CONFIG_BYTES = 1 << 20

_DEFAULT_HUB = Hub()


@dataclass(frozen=True, eq=False)
class AdapterTensors:
    """An adapter in memory, as PEFT would save it."""

    config: Mapping[str, Any]  # what `LoraConfig.to_dict()` gives; the LoraConfig itself will do
    tensors: Mapping[str, Any]  # numpy arrays or torch tensors, under PEFT's names
    origin: str | None = None  # what to call it in a refusal
    folder: Path | None = None  # where its own tokenizer may lie

    def __post_init__(self) -> None:
        if hasattr(self.config, "to_dict"):
            object.__setattr__(self, "config", self.config.to_dict())
        if not isinstance(self.config, Mapping) or not isinstance(self.tensors, Mapping):
            raise AdapterError("an adapter in memory is a LoRA config and a dict of named tensors")

    def copied_tensors(self) -> dict[str, NDArray[Any]]:
        return {name: _as_array(name, value).copy() for name, value in self.tensors.items()}


AdapterSource = str | os.PathLike[str] | AdapterTensors


def read_adapter(
    source: AdapterSource,
    model: ModelInfo,
    *,
    hub: Hub = _DEFAULT_HUB,
    drop_missing_layers: bool = False,
    live: bool = False,
) -> Adapter:
    """The result owns its memory, so later changes to the source do not reach it.

    `drop_missing_layers` allows tensors for layers that were cut from the end of the model.
    Only an adapter that is loaded `live` can have more than LoRA's factors.
    """
    fetched = fetch_adapter(source, hub=hub)
    try:
        settings = parse_settings(fetched.config)
        arrays = {str(name): _as_array(name, value) for name, value in fetched.tensors.items()}
        fit = partial(fit_adapter, settings, arrays, drop_missing_layers=drop_missing_layers)
        adapter = _fit_at_least_text(fit, model) if live else fit(Places(model))
        if adapter.own and not live:
            raise _more_than_factors(adapter, model)
    except AdapterError as error:
        raise _about(source, error) from None
    return replace(adapter, folder=fetched.folder)


def fetch_adapter(source: AdapterSource, *, hub: Hub = _DEFAULT_HUB) -> AdapterTensors:
    """The adapter's config and tensors, not yet checked against any model."""
    if isinstance(source, AdapterTensors):
        return source
    if not isinstance(source, str | os.PathLike):
        raise AdapterError(
            f"an adapter is a folder, a hub id or AdapterTensors, not {type(source).__name__}"
        )
    try:
        folder = _find_folder(source, hub)
        config = read_config(folder / CONFIG_FILE)
        return AdapterTensors(config, _read_tensors(folder), os.fspath(source), folder)
    except (AdapterError, CheckpointError, UnsupportedError, OSError) as error:
        raise _about(source, error) from None


def adapter_folder(source: AdapterSource, hub: Hub) -> Path | None:
    """None also if it cannot be found, which loading it will report."""
    if isinstance(source, AdapterTensors):
        return source.folder
    with suppress(QilnError, OSError, TypeError):
        return _find_folder(source, hub)
    return None


def adapter_content_key(source: str, hub: Hub, with_text: bool = True) -> str:
    """The hash of an adapter's files, for callers that have no model to fit it to."""
    if is_head(source):
        from qiln.adapters.head import read_head

        return read_head(source).digest()
    try:
        folder, digest_cache = _find_folder(source, hub), Cache().digests
        offered = open_repository(folder, _DEFAULT_HUB).files if with_text else ()
        paths = (folder / name for name in (CONFIG_FILE, WEIGHTS_FILE, *_text_files(offered)))
        # A missing file is left for loading, which has the better advice.
        return digest_of([path.is_file() and file_digest(path, digest_cache) for path in paths])
    except (CheckpointError, OSError) as error:
        raise _about(source, error) from None


def _fit_at_least_text(fit: Callable[[Places], Adapter], model: ModelInfo) -> Adapter:
    """An adapter whose part for the tower does not fit still answers text."""
    try:
        return fit(Places(model))
    except AdapterError as error:
        if model.generates and model.pictures:
            with suppress(AdapterError):
                adapter = fit(Places(_without_tower(model)))
                notice(f"This adapter will take no pictures: {error}.")
                return replace(adapter, no_pictures=f"its adapter does not fit the tower ({error})")
        raise


def _without_tower(model: ModelInfo) -> ModelInfo:
    towers = {x.module.removeprefix("model.").partition(".")[0] for x in model.sites if x.graph}
    names = model.module_names
    return replace(
        model,
        sites=tuple(site for site in model.sites if not site.graph),
        norms=tuple(norm for norm in model.norms if not norm.graph),
        module_names=replace(names, passed_over=(*names.passed_over, *towers)),
    )


def _more_than_factors(adapter: Adapter, model: ModelInfo) -> AdapterError:
    name, own = next(iter(adapter.own.items()))
    modules = {s.name: s.module for s in model.sites} | {n.name: n.module for n in model.norms}
    place = modules[name] + ("" if own.rows is None and own.gain is None else ".weight")
    return AdapterError(
        f"it has {' and '.join(adapter.features)}, first at {place}, which an export cannot hold; "
        f"load it live on the cpu target, or {MERGE_ADVICE}"
    )


def _about(source: AdapterSource, error: Exception) -> AdapterError:
    name = source.origin if isinstance(source, AdapterTensors) else os.fspath(source)
    return AdapterError(f"cannot load the adapter {'in memory' if name is None else name}: {error}")


def _find_folder(source: str | os.PathLike[str], hub: Hub) -> Path:
    path = Path(source)
    if path.name in (CONFIG_FILE, WEIGHTS_FILE) and path.is_file():
        return path.parent
    offered = open_repository(os.fspath(source), hub).files
    return locate(os.fspath(source), adapter_files(offered), hub)


def adapter_files(offered: Collection[str]) -> list[str]:
    """Those that are worth downloading."""
    weights = [name for name in (CONFIG_FILE, WEIGHTS_FILE) if name in offered]
    return weights + _text_files(offered) if CONFIG_FILE in offered else []


def _text_files(offered: Collection[str]) -> list[str]:
    """Its own tokenizer, stop tokens, names of labels, and pooling."""
    settings = [name for name in (GENERATION_CONFIG, CONFIG) if name in offered]
    return tokenizer_files(offered) + settings + pooling_files(offered)


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        inner = sorted(path.parent.glob(f"*/{CONFIG_FILE}"))
        advice = f"try {inner[-1].parent}" if inner else "name the folder that PEFT saved"
        if is_head(path.parent):
            advice = "it is a trained head, so export or compile it as the model"
        raise AdapterError(f"it has no {CONFIG_FILE}; {advice}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise AdapterError(f"{CONFIG_FILE} is over the limit of {MAX_CONFIG_BYTES} bytes")
    return read_json(path)


def _read_tensors(folder: Path) -> dict[str, NDArray[Any]]:
    if not (folder / WEIGHTS_FILE).is_file():
        raise AdapterError(
            f"it has no {WEIGHTS_FILE}; if it has adapter_model.bin, a pickle that Qiln never "
            "opens, load it with PEFT and call save_pretrained() again"
        )
    tensors = read_safetensors(folder / WEIGHTS_FILE)
    if (folder / "modules.json").exists():  # sentence-transformers trains its dense layers in full
        from qiln.checkpoint.sentence import read_modules

        tensors |= read_modules(folder, ["modules.json"])[1]
    return {name: tensor.read() for name, tensor in tensors.items()}


def _as_array(name: object, value: Any) -> NDArray[Any]:
    if isinstance(value, Tensor):
        return value.read()
    if hasattr(value, "detach"):  # torch, whose bfloat16 has no numpy form
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if not isinstance(value, np.ndarray):
        raise AdapterError(f"{name} is a {type(value).__name__}, not a numpy or torch tensor")
    return value
