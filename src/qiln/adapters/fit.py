"""Matches an adapter's tensors to a model's sites. Every tensor is used, or named in a refusal."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.adapters.config import MERGE_ADVICE, LoraSettings
from qiln.adapters.fingerprint import has_fingerprint
from qiln.errors import AdapterError
from qiln.lora import LoraPair, Site
from qiln.progress import notice

Array = NDArray[Any]

_PREFIX = "base_model.model."
# A live model's state dict has the adapter's name after lora_A; a saved one has not.
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.[^.]+)?\.weight|embedding_([AB])(?:\.[^.]+)?)")
_LAYER = re.compile(r"\.(\d{1,9})\.")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj")
_STACKS = ("gate_up_proj", "down_proj")  # the parameters that hold all of a layer's experts
# Modules that were renamed from one release of transformers to another.
_RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
    (".embed_out.", ".lm_head."),
)
_FEATURES_BY_NAME = (
    ("lora_magnitude_vector", "DoRA"),
    ("trainable_tokens", "trained or added tokens"),
    (".bias", "trained biases"),
)
_FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_WRONG_BASE = "use the base model that it was trained on"


@dataclass(frozen=True)
class _Module:
    """The two factors that PEFT keeps for one module."""

    path: str  # as the adapter spells it
    a: Array
    b: Array


def fit_to_sites(
    settings: LoraSettings,
    arrays: Mapping[str, Array],
    sites: Sequence[Site],
    drop_missing_layers: bool,
) -> dict[str, LoraPair]:
    sites_of: dict[str, list[Site]] = defaultdict(list)
    for site in sites:
        sites_of[_canonical(site.module)].append(site)
    sites_of = dict(sites_of)
    modules = _collect_modules(arrays, sites_of)
    if drop_missing_layers:
        modules = _without_missing_layers(modules, sites_of)
    elif not modules:
        raise AdapterError("it holds no LoRA tensors; save it again from the trained model")

    pairs: dict[str, LoraPair] = {}
    for module in modules:
        if own_sites := sites_of.get(_canonical(module.path)):
            fitted = _fit_module(settings, module, own_sites)
        else:
            fitted = _fit_stacked_experts(settings, module, sites_of)
        if not pairs.keys().isdisjoint(fitted):
            raise AdapterError(f"it adapts {module.path} twice; give one adapter's tensors")
        pairs.update(fitted)
    _require_every_target(settings, sites, pairs)
    return pairs


def _canonical(path: str) -> str:
    path = f".{path}."
    for old, new in _RENAMES:
        path = path.replace(old, new)
    return path[1:-1]


def _collect_modules(arrays: Mapping[str, Array], sites_of: dict[str, list[Site]]) -> list[_Module]:
    factors: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, values in arrays.items():
        short_name = name.removeprefix(_PREFIX)
        found = _FACTOR.fullmatch(short_name)
        if found is None:
            _require_base_copy(short_name, values, sites_of)
            continue
        path, letter = found[1], found[2] or found[3]
        if letter in factors[path]:
            raise AdapterError(f"it has two lora_{letter} for {path}; give one adapter's tensors")
        factors[path][letter] = _own_copy(name, values)
    for path, both in factors.items():
        if len(both) < 2:
            raise AdapterError(f"{path} has only one of lora_A and lora_B; save it again")
    return [_Module(path, both["A"], both["B"]) for path, both in factors.items()]


def _own_copy(name: str, values: Array) -> Array:
    type_name = values.dtype.type.__name__
    if type_name not in _FLOAT_TYPES or values.ndim != 2:
        raise AdapterError(
            f"{name} is {type_name} {list(values.shape)}, not a matrix of floats; save it again"
        )
    if type_name in _INFINITY_BITS and values.dtype.isnative:
        values = np.array(values, order="C")
        # Several times faster than isfinite, which widens these types one value at a time.
        finite = (values.view(np.uint16) & 0x7FFF).max(initial=0) < _INFINITY_BITS[type_name]
    else:
        with np.errstate(over="ignore"):
            values = np.array(values, dtype=np.float32, order="C")
        finite = np.isfinite(values).all()
    if not finite:
        raise AdapterError(f"{name} holds NaN or infinity; use an earlier training checkpoint")
    return values


def _require_base_copy(name: str, values: Array, sites_of: dict[str, list[Site]]) -> None:
    """PEFT saves the whole embedding and head when either is a target, trained or not."""
    path = re.sub(r"(\.base_layer)?\.(weight|bias)$", "", name)
    site = next(iter(sites_of.get(_canonical(path), ())), None)
    is_comparable = values.ndim in (1, 2) and values.dtype.type.__name__ in _FLOAT_TYPES
    if site and site.fingerprint and is_comparable and has_fingerprint(values, site.fingerprint):
        return
    for mark, feature in _FEATURES_BY_NAME:
        if mark in name:
            raise AdapterError(f"it has {feature} ({name}), which Qiln lacks; {MERGE_ADVICE}")
    if site is None or not site.fingerprint or not is_comparable:
        raise AdapterError(
            f"{name} is not a LoRA tensor; if that weight was trained in full (modules_to_save), "
            f"{MERGE_ADVICE}"
        )
    vocabulary = site.inputs if site.embedding else site.module_outputs
    if len(values) != vocabulary:
        raise AdapterError(
            f"it has a changed or added vocabulary ({name} has {len(values)} tokens, the model "
            f"{vocabulary}); {_WRONG_BASE}, or {MERGE_ADVICE}"
        )
    raise AdapterError(
        f"its copy of {path} differs from this model's; if that table was only rounded, save "
        f"with save_embedding_layers=False; if it was trained, {MERGE_ADVICE}"
    )


def _layer_of(path: str) -> int:
    found = _LAYER.search(path)
    return int(found[1]) if found else -1


def _without_missing_layers(modules: list[_Module], sites_of: Mapping[str, Any]) -> list[_Module]:
    last_layer = max(map(_layer_of, sites_of), default=-1)
    kept = [module for module in modules if _layer_of(module.path) <= last_layer]
    if not kept:
        raise AdapterError(f"it changes nothing in layers 0 to {last_layer}; keep more layers")
    if len(kept) < len(modules):
        notice(f"Leaving out an adapter's tensors of the layers after the first {last_layer + 1}.")
    return kept


def _require_shapes(module: _Module, rank: int, inputs: int, outputs: int) -> None:
    a, b = module.a.shape, module.b.shape
    if (a[1], b[0]) != (inputs, outputs):
        raise AdapterError(
            f"its {module.path} takes {a[1]} values and gives {b[0]}, but this model's takes "
            f"{inputs} and gives {outputs}; {_WRONG_BASE}"
        )
    if (a[0], b[1]) != (rank, rank):
        raise AdapterError(
            f"its config gives {module.path} rank {rank}, but A is {list(a)} and B is {list(b)}; "
            "use the config that was saved with these tensors"
        )


def _fit_module(settings: LoraSettings, module: _Module, sites: list[Site]) -> dict[str, LoraPair]:
    first, path = sites[0], module.path
    if settings.targets_parameter(f"{path}.weight"):
        path = f"{path}.weight"
    elif not (
        settings.modules is None
        or settings.targets_module(path)
        or (settings.tied and first.fingerprint)
    ):
        raise _not_a_target(path)
    _require_shapes(module, settings.rank_of(path), first.inputs, first.module_outputs)
    scale = settings.scale_of(path)
    return {site.name: LoraPair(module.a, _rows(module.b, site), scale) for site in sites}


def _rows(b: Array, site: Site) -> Array:
    runs = [b[start:stop] for start, stop in site.rows]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _fit_stacked_experts(
    settings: LoraSettings, module: _Module, sites_of: dict[str, list[Site]]
) -> dict[str, LoraPair]:
    """Since transformers 5 a layer's experts are two 3-D parameters, each with one A and one B."""
    owner = module.path.removesuffix(".base_layer")
    stem = _canonical(owner)
    count = 0
    while f"{stem}.{count}.down_proj" in sites_of:
        count += 1
    if not count:
        raise AdapterError(f"it adapts {module.path}, which this model lacks; {_WRONG_BASE}")
    # PEFT wraps one parameter after the other, so the first ends up under `base_layer`.
    targets = [name for name in _STACKS if settings.targets_parameter(f"{owner}.{name}")]
    is_inner = owner != module.path
    if len(targets) <= is_inner:
        raise _not_a_target(module.path)
    parameter = targets[0] if is_inner else targets[-1]
    parts = ("down_proj",) if parameter == "down_proj" else ("gate_proj", "up_proj")
    rank, scale = (
        settings.rank_of(f"{owner}.{parameter}"),
        settings.scale_of(f"{owner}.{parameter}"),
    )
    example = sites_of[f"{stem}.0.{parts[0]}"][0]
    width = example.module_outputs
    _require_shapes(module, rank * count, example.inputs, width * len(parts))
    return {
        sites_of[f"{stem}.{expert}.{part}"][0].name: LoraPair(
            module.a[expert * rank : (expert + 1) * rank],
            np.ascontiguousarray(module.b[index * width : (index + 1) * width, expert::count]),
            scale,
        )
        for expert in range(count)
        for index, part in enumerate(parts)
    }


def _not_a_target(path: str) -> AdapterError:
    return AdapterError(
        f"it has tensors for {path}, which its config does not target; "
        "use the config that was saved with these tensors"
    )


def _require_every_target(
    settings: LoraSettings, sites: Sequence[Site], pairs: Mapping[str, LoraPair]
) -> None:
    """Catches an adapter for a shallower model of the same width, and one that lost tensors."""
    routers = {f"{found[1].removesuffix('experts')}gate" for found in _experts_among(sites)}
    adapted_kinds = {_LAYER.sub(".", site.module) for site in sites if site.name in pairs}
    for site in sites:
        if site.name in pairs:
            continue
        path = _canonical(site.module)
        expert = _EXPERT.fullmatch(path)
        kind_is_adapted = _LAYER.sub(".", site.module) in adapted_kinds
        if expert:
            stack = "down_proj" if expert[3] == "down" else "gate_up_proj"
            wanted = settings.targets_parameter(f"{expert[1]}.{stack}")
        else:
            wanted = settings.targets_parameter(f"{path}.weight")
        # Whether experts and routers are modules at all depends on the release of transformers.
        if kind_is_adapted or not (expert or path in routers):
            wanted = wanted or settings.targets_module(site.module)
        if wanted:
            raise AdapterError(
                f"its config targets {site.module}, but it has no tensors for it; {_WRONG_BASE}"
            )


def _experts_among(sites: Sequence[Site]) -> list[re.Match[str]]:
    found = (_EXPERT.fullmatch(_canonical(s.module)) for s in sites if ".experts." in s.module)
    return [match for match in found if match]
