"""Matches LoRA's A and B to a model's sites."""

import re
from collections.abc import Mapping

import numpy as np

from qiln.adapters.config import LoraSettings
from qiln.adapters.places import LAYER, Places, share_of
from qiln.adapters.tensors import WRONG_BASE, Array, Module, checked_copy
from qiln.errors import AdapterError
from qiln.info import Site
from qiln.lora import LoraPair

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj")
# The parameters that hold all of a layer's experts, each with its parts.
_STACKS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


def fit_factors(
    settings: LoraSettings, modules: Mapping[str, Module], places: Places, sizes: Mapping[str, int]
) -> dict[str, LoraPair]:
    """`sizes` has the rows of the embedding and the head, by site, where they have changed."""
    pairs: dict[str, LoraPair] = {}
    for path, module in modules.items():
        parts = [part for part in ("lora_A", "lora_B") if part in module.parts]
        if not parts:
            continue
        if len(parts) == 1:
            raise AdapterError(f"{module.path} has only one of lora_A and lora_B; save it again")
        a, b = (checked_copy(f"{module.path}.{part}", module.parts[part]) for part in parts)
        if sites := places.sites.get(path):
            fitted = _fit_module(settings, module.path, a, b, sites, sizes.get(sites[0].name))
        else:
            fitted = _fit_stacked_experts(settings, module.path, a, b, places)
        if not pairs.keys().isdisjoint(fitted):
            raise AdapterError(f"it adapts {module.path} twice; give one adapter's tensors")
        pairs.update(fitted)
    return pairs


def module_scale(settings: LoraSettings, path: str) -> float:
    return settings.scale_of(_target_path(settings, path))


def _target_path(settings: LoraSettings, path: str) -> str:
    return f"{path}.weight" if settings.targets_parameter(f"{path}.weight") else path


def _require_shapes(path: str, a: Array, b: Array, rank: int, inputs: int, outputs: int) -> None:
    if (a.shape[1], len(b)) != (inputs, outputs):
        raise AdapterError(
            f"its {path} takes {a.shape[1]} values and gives {len(b)}, but this model's takes "
            f"{inputs} and gives {outputs}; {WRONG_BASE}"
        )
    if (len(a), b.shape[1]) != (rank, rank):
        raise AdapterError(
            f"its config gives {path} rank {rank}, but A is {list(a.shape)} and B is "
            f"{list(b.shape)}; use the config that was saved with these tensors"
        )


def _fit_module(
    settings: LoraSettings, path: str, a: Array, b: Array, sites: list[Site], size: int | None
) -> dict[str, LoraPair]:
    first, target = sites[0], _target_path(settings, path)
    if not (
        target != path
        or settings.modules is None
        or settings.targets_module(path)
        or (settings.tied and first.fingerprint)
    ):
        raise _not_a_target(path)
    inputs, outputs = first.inputs, first.module_outputs
    if size:
        inputs, outputs = (size, outputs) if first.embedding else (inputs, size)
    _require_shapes(path, a, b, settings.rank_of(target), inputs, outputs)
    return {site.name: _pair(site, a, b, settings.scale_of(target)) for site in sites}


def _pair(site: Site, a: Array, b: Array, scale: float) -> LoraPair:
    b = share_of(site, b)
    if site.transposed:
        return LoraPair(np.ascontiguousarray(b.T), np.ascontiguousarray(a.T), scale)
    return LoraPair(a, b, scale)


def _fit_stacked_experts(
    settings: LoraSettings, path: str, a: Array, b: Array, places: Places
) -> dict[str, LoraPair]:
    """Since transformers 5 a layer's experts are two 3-D parameters, each with one A and one B."""
    owner = path.removesuffix(".base_layer")
    stem = places.names.canonical(owner)
    count = 0
    while f"{stem}.{count}.down_proj" in places.sites:
        count += 1
    if not count:
        raise AdapterError(f"it adapts {path}, which this model lacks; {WRONG_BASE}")
    # PEFT wraps one parameter after the other, so the first ends up under `base_layer`.
    stacks = (_stack_of(places, stem, "up"), "down_proj")
    targets = [name for name in stacks if settings.targets_parameter(f"{owner}.{name}")]
    is_inner = owner != path
    if len(targets) <= is_inner:
        raise _not_a_target(path)
    stack = targets[0] if is_inner else targets[-1]
    parts = _STACKS[stack]
    rank, scale = settings.rank_of(f"{owner}.{stack}"), settings.scale_of(f"{owner}.{stack}")
    example = places.sites[f"{stem}.0.{parts[0]}"][0]
    inputs, outputs = example.inputs, example.module_outputs * len(parts)
    fits_swapped = (a.shape[1], len(b)) == (outputs, inputs)
    if fits_swapped and (inputs != outputs or _saves_swapped(settings, places)):
        _require_shapes(path, a, b, rank * count, outputs, inputs)
        # A's rows come expert by expert, while B's columns take the experts in turn.
        a, b = (
            np.ascontiguousarray(b.reshape(inputs, rank, count).T).reshape(-1, inputs),
            np.ascontiguousarray(a.reshape(count, rank, outputs).T).reshape(outputs, -1),
        )
    _require_shapes(path, a, b, rank * count, inputs, outputs)
    shares = np.split(b, len(parts))
    if places.names.interleaved:
        shares = [b[index :: len(parts)] for index in range(len(parts))]
    return {
        places.sites[f"{stem}.{expert}.{part}"][0].name: LoraPair(
            a[expert * rank : (expert + 1) * rank],
            np.ascontiguousarray(share[:, expert::count]),
            scale,
        )
        for expert in range(count)
        for part, share in zip(parts, shares, strict=True)
    }


def _saves_swapped(settings: LoraSettings, places: Places) -> bool:
    """Whether that release of PEFT took a stack's outputs for its inputs."""
    if places.names.interleaved:  # gpt-oss, whose stacks alone are [experts, inputs, outputs]
        return settings.peft_version == (0, 19, 0)
    return settings.peft_version <= (0, 19, 0)


def _stack_of(places: Places, stem: str, part: str) -> str:
    if part == "down":
        return "down_proj"
    return "gate_up_proj" if f"{stem}.0.gate_proj" in places.sites else "up_proj"


def _not_a_target(path: str) -> AdapterError:
    return AdapterError(
        f"it has tensors for {path}, which its config does not target; "
        "use the config that was saved with these tensors"
    )


def require_every_target(
    settings: LoraSettings, places: Places, pairs: Mapping[str, LoraPair]
) -> None:
    """Catches an adapter for a shallower model of the same width, and one that lost tensors."""
    experts = {path: _EXPERT.fullmatch(path) for path in places.sites if ".experts." in path}
    stems = {found[1] for found in experts.values() if found}
    routers = {stem.removesuffix("experts") + places.names.router for stem in stems}
    adapted_kinds = {LAYER.sub(".", s.module) for s in places.info.sites if s.name in pairs}
    # An adapter of the text model alone may have targets that the tower's modules match too.
    graphs = {None, *(site.graph for site in places.info.sites if site.name in pairs)}
    for path, (site, *_) in places.sites.items():
        if site.name in pairs or site.graph not in graphs or settings.saves(site.module):
            continue
        if expert := experts.get(path):
            parameter = f"{expert[1]}.{_stack_of(places, expert[1], expert[3])}"
        else:
            parameter = f"{path}.weight"
        wanted = settings.targets_parameter(parameter)
        # Whether experts and routers are modules at all depends on the release of transformers.
        if LAYER.sub(".", site.module) in adapted_kinds or not (expert or path in routers):
            wanted = wanted or settings.targets_module(site.module)
        if wanted:
            raise AdapterError(
                f"its config targets {site.module}, but it has no tensors for it; {WRONG_BASE}"
            )
