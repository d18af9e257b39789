"""Matches an adapter's tensors to a model. Every tensor is used, or named in a refusal."""

from collections.abc import Mapping
from dataclasses import fields, replace

import numpy as np
import xxhash

from qiln.adapters.config import MERGE_ADVICE, LoraSettings
from qiln.adapters.factors import fit_factors, module_scale, require_every_target
from qiln.adapters.fingerprint import has_fingerprint
from qiln.adapters.places import Places, layer_of, share_of
from qiln.adapters.tables import fit_tables, missing_copy
from qiln.adapters.tensors import WRONG_BASE, Array, Module, checked_copy, collect_modules
from qiln.errors import AdapterError
from qiln.info import NormSite, Site
from qiln.lora import Adapter, LoraPair, OwnWeights
from qiln.progress import notice

_SAVED = "fully trained modules (modules_to_save)"
_BIASES = "trained biases"


def fit_adapter(
    settings: LoraSettings, arrays: Mapping[str, Array], places: Places, drop_missing_layers: bool
) -> Adapter:
    modules = collect_modules(arrays, places.names, places)
    if not (places.info.generates or places.info.pooling.labels):
        # "all-linear" takes in BERT's pooler, whose output an embedder never uses.
        modules = {path: each for path, each in modules.items() if not path.startswith("pooler.")}
    if drop_missing_layers:
        modules = _without_missing_layers(modules, places)
    if not modules:
        raise AdapterError("it holds no LoRA tensors; save it again from the trained model")
    tables = fit_tables(settings, modules, places)
    own, features = tables.own, tables.features
    sizes = {site: weights.size for site, weights in own.items() if weights.size}
    pairs = fit_factors(settings, modules, places, sizes)
    for path, module in modules.items():
        if path in places.sites:
            features += _fit_to_sites(settings, module, places, places.sites[path], own)
        elif path in places.norms:
            features += _fit_to_norms(module, places.norms[path], own)
        elif module.parts.keys() - {"lora_A", "lora_B"}:
            raise _no_place_for(module, places)
    require_every_target(settings, places, pairs)
    _require_every_copy(settings, modules, places)
    if not pairs and not own:
        raise AdapterError("it holds no LoRA tensors; save it again from the trained model")
    return Adapter(
        _digest(pairs, own),
        pairs,
        own,
        tuple(dict.fromkeys(features)),
        tables.vocab_size,
        tables.labels,
    )


def _without_missing_layers(modules: Mapping[str, Module], places: Places) -> dict[str, Module]:
    main = (path for path, (site, *_) in places.sites.items() if site.graph is None)
    last_layer = max(map(layer_of, main), default=-1)
    kept = {
        path: x for path, x in modules.items() if path in places or layer_of(path) <= last_layer
    }
    if not kept:
        raise AdapterError(f"it changes nothing in layers 0 to {last_layer}; keep more layers")
    if len(kept) < len(modules):
        notice(f"Leaving out an adapter's tensors of the layers after the first {last_layer + 1}.")
    return kept


def _vector(module: Module, part: str, size: int) -> Array | None:
    values = module.trained(part)
    if values is None:
        return None
    values = checked_copy(f"the {part} of {module.path}", values, 1).astype(np.float32)
    if len(values) != size:
        raise AdapterError(
            f"the {part} of its {module.path} has {len(values)} values, but this model needs "
            f"{size}; {WRONG_BASE}"
        )
    return values


def _fit_to_sites(
    settings: LoraSettings,
    module: Module,
    places: Places,
    sites: list[Site],
    own: dict[str, OwnWeights],
) -> list[str]:
    """Adds to `own` whatever the module has besides A and B, and says what that was."""
    first = sites[0]
    resized = 0 if first.embedding else own.get(first.name, OwnWeights()).size
    bias, lora_bias, magnitudes = (
        _vector(module, part, resized or first.module_outputs)
        for part in ("bias", "lora_bias", "magnitudes")
    )
    if bias is not None and has_fingerprint(bias, first.fingerprint):
        bias = None  # PEFT saves the head's bias with the head, trained or not
    for part, wanted in (("magnitudes", settings.dora), ("lora_bias", settings.lora_bias)):
        if (part in module.parts) != (wanted and "lora_A" in module.parts):
            setting = "DoRA (use_dora)" if part == "magnitudes" else "lora_bias"
            raise AdapterError(
                f"its config and its tensors for {module.path} disagree on {setting}; "
                "use the config that was saved with these tensors"
            )
    if "tokens" in module.parts:
        raise _no_place_for(module, places)
    if lora_bias is not None:
        lora_bias *= np.float32(module_scale(settings, module.path))
    found = {
        _SAVED: ("rows", _saved_matrix(module, places, first)),
        "DoRA (use_dora)": ("magnitudes", magnitudes),
        _BIASES: ("bias", bias),
        "a bias on B (lora_bias)": ("added_bias", lora_bias),
    }
    present = {k: (field, values) for k, (field, values) in found.items() if values is not None}
    for site in sites if present else ():
        shares = {field: share_of(site, values) for field, values in present.values()}
        if site.transposed:
            if magnitudes is not None:
                raise AdapterError(
                    f"it has DoRA for {module.path}, which latent attention folds into its "
                    f"queries; leave that module out of target_modules, or {MERGE_ADVICE}"
                )
            # These are keys, and a bias that all of them have changes no softmax.
            shares = {field: values for field, values in shares.items() if field == "rows"}
        if "rows" in shares:
            turned = site.embedding or site.transposed
            rows = np.ascontiguousarray(shares["rows"].T if turned else shares["rows"])
            shares |= {"rows": rows, "indices": np.arange(len(rows))}
        own[site.name] = replace(own.get(site.name, OwnWeights()), **shares)  # type: ignore[arg-type]
    return list(present)


def _saved_matrix(module: Module, places: Places, site: Site) -> Array | None:
    """As [outputs, inputs], also for an embedding."""
    if (weight := module.trained("weight")) is None:
        return None
    if not places.norms:  # then it does not say which way round its matrices are stored
        raise _no_place_for(module, places)
    weight = checked_copy(f"{module.path}.weight", weight)
    if site.embedding or (places.names.transposed and layer_of(module.path) >= 0):
        weight = weight.T
    if weight.shape != (site.module_outputs, site.inputs):
        raise AdapterError(
            f"its {module.path} takes {weight.shape[1]} values and gives {len(weight)}, but this "
            f"model's takes {site.inputs} and gives {site.module_outputs}; {WRONG_BASE}"
        )
    return weight


def _fit_to_norms(module: Module, norms: list[NormSite], own: dict[str, OwnWeights]) -> list[str]:
    if any(part.rpartition(" ")[2] not in ("weight", "bias") for part in module.parts):
        raise AdapterError(f"it adapts {module.path}, which is a norm; {WRONG_BASE}")
    weight, bias = (_vector(module, part, norms[0].size) for part in ("weight", "bias"))
    for norm in norms:
        gain = None if weight is None else weight + np.float32(norm.offset)
        own[norm.name] = OwnWeights(bias=bias, gain=gain)
    return [_BIASES if weight is None else _SAVED]


def _no_place_for(module: Module, places: Places) -> AdapterError:
    part = min(module.parts.keys() - {"lora_A", "lora_B"})
    kind = {"magnitudes": "DoRA", "tokens": "trained tokens"}.get(part, _SAVED)
    what = f"it has {_BIASES if part.endswith('bias') else kind} for {module.path}.{part}"
    if not places.norms:
        return AdapterError(f"{what}, which this export has no place for; export it again")
    return AdapterError(
        f"{what}, which is no matrix or norm that can be replaced here; {WRONG_BASE}, "
        f"or {MERGE_ADVICE}"
    )


def _require_every_copy(
    settings: LoraSettings, modules: Mapping[str, Module], places: Places
) -> None:
    for path, (site, *_) in places.sites.items() if settings.saved else ():
        is_wanted = site not in (places.embedding, places.head) and settings.saves(site.module)
        if is_wanted and (path not in modules or modules[path].trained("weight") is None):
            raise missing_copy(site.module)


def _digest(pairs: Mapping[str, LoraPair], own: Mapping[str, OwnWeights]) -> str:
    state = xxhash.xxh3_128()

    def add(values: Array) -> None:
        state.update(f" {values.dtype.type.__name__} {values.shape} ".encode())
        state.update(np.ascontiguousarray(values).view(np.uint8).data)

    for site, pair in sorted(pairs.items()):
        state.update(f"{site} {pair.scale!r}".encode())
        add(pair.a)
        add(pair.b)
    for site, weights in sorted(own.items()):
        state.update(f"{site} {weights.size}".encode())
        for name in (field.name for field in fields(weights)):
            if isinstance(values := getattr(weights, name), np.ndarray):
                state.update(name.encode())
                add(values)
    return state.hexdigest()
