"""PEFT's `adapter_config.json`: each setting is honoured, harmless at inference, or refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qiln.errors import AdapterError

MAX_RANK = 4096
MERGE_ADVICE = "merge it into its base model with PEFT's merge_and_unload(), and load that model"

HONOURED = frozenset({
    "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform",
    "layers_pattern", "init_lora_weights", "ensure_weight_tying", "target_modules_to_tie",
    "bias",  # trained biases show as tensors, and are refused there; many models have none
})  # fmt: skip

# These describe the adapter, or steer training, loading or the first values of A and B.
HARMLESS = frozenset({
    "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision",
    "inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size",
    "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config",
    "velora_config", "modules_to_tie",
    "fan_in_fan_out",  # only says how the base weight is stored: A and B are laid out alike
})  # fmt: skip

REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "fully trained modules",
    "lora_bias": "a bias on B",
    "trainable_token_indices": "trained or added tokens",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's parallel layers",
}

# The other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the base weights.
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")

_MAY_BACKTRACK = re.compile(r"[*+?{|]")

Selector = re.Pattern[str] | tuple[str, ...]  # a whole-path pattern, or endings of paths
Overrides = tuple[tuple[re.Pattern[str], float], ...]


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    rank_stabilised: bool
    ranks: Overrides
    alphas: Overrides
    modules: Selector | None  # None: PEFT would choose, so the tensors decide
    parameters: tuple[str, ...]
    excluded: Selector
    layers: frozenset[int]  # empty: all of them
    layer_finders: tuple[re.Pattern[str], ...]
    tied: bool  # PEFT then adapts the embedding and the head, whichever of them is named
    may_backtrack: bool  # some pattern is more than a name

    @property
    def patterns(self) -> list[str]:
        overrides = (pattern for pattern, _ in (*self.ranks, *self.alphas))
        every = (self.modules, self.excluded, *overrides, *self.layer_finders)
        return [each.pattern for each in every if isinstance(each, re.Pattern)]

    def rank_of(self, path: str) -> int:
        return int(_first_match(self.ranks, path, self.rank))

    def scale_of(self, path: str) -> float:
        rank = self.rank_of(path)
        alpha = _first_match(self.alphas, path, self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilised else rank)

    def targets_parameter(self, path: str) -> bool:
        return _selects(self.parameters, path)

    def targets_module(self, path: str) -> bool:
        if self.modules is None or _selects(self.excluded, path):
            return False
        if not _selects(self.modules, path):
            return False
        if not self.layers or isinstance(self.modules, re.Pattern) or path in self.modules:
            return True
        found = next(filter(None, (finder.match(path) for finder in self.layer_finders)), None)
        return found is not None and int(found["layer"] or -1) in self.layers


def parse_settings(config: Mapping[str, Any]) -> LoraSettings:
    _refuse_unsupported(config)
    targets = config.get("target_modules")
    chosen_by_peft = (targets is None and not config.get("target_parameters")) or (
        isinstance(targets, str) and targets.lower() == "all-linear"
    )
    lists = _names(config, "layers_pattern")
    finders = [rf"(?:.*?\.)??{name}\.(?P<layer>\d+)\." for name in lists]
    return LoraSettings(
        rank=_rank("r", config.get("r", 8)),
        alpha=_alpha("lora_alpha", config.get("lora_alpha", 8)),
        rank_stabilised=_switch(config, "use_rslora"),
        ranks=_overrides(config, "rank_pattern"),
        alphas=_overrides(config, "alpha_pattern"),
        modules=None if chosen_by_peft else _selector(config, "target_modules"),
        parameters=_names(config, "target_parameters"),
        excluded=_selector(config, "exclude_modules"),
        layers=_layers(config.get("layers_to_transform")),
        layer_finders=tuple(
            _pattern("layers_pattern", finder) for finder in finders or [r".*?\.(?P<layer>\d+)\."]
        ),
        tied=_switch(config, "ensure_weight_tying"),
        may_backtrack=_may_backtrack(config),
    )


def _may_backtrack(config: Mapping[str, Any]) -> bool:
    """For a config whose types have been checked."""
    texts = [config.get("target_modules"), config.get("exclude_modules")]
    texts += _names(config, "layers_pattern")
    texts += [
        str(name) for key in ("rank_pattern", "alpha_pattern") for name in config.get(key) or ()
    ]
    return any(isinstance(text, str) and _MAY_BACKTRACK.search(text) for text in texts)


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    method = config.get("peft_type")
    method = getattr(method, "value", method)  # an enum, in a config held in memory
    if method not in (None, "LORA"):
        raise AdapterError(f"its peft_type is {method!r}, and only LORA is read; {MERGE_ADVICE}")
    for key, value in config.items():
        is_off = value is None or value is False or value == []
        if is_off or key in HONOURED or key in HARMLESS:
            continue
        if key in REFUSED:
            raise AdapterError(f"it uses {REFUSED[key]} ({key}), which Qiln lacks; {MERGE_ADVICE}")
        if value != {}:
            raise AdapterError(
                f"it sets {key!r}, which Qiln does not know; remove that setting if it has no "
                f"effect at inference, or {MERGE_ADVICE}"
            )
    init = config.get("init_lora_weights")
    if isinstance(init, str) and init.lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights={init!r} changes the base weights too; save it as plain LoRA with "
            f"PEFT's path_initial_model_for_weight_conversion, or {MERGE_ADVICE}"
        )


def _selects(selector: Selector, path: str) -> bool:
    if isinstance(selector, re.Pattern):
        return selector.fullmatch(path) is not None
    return any(path == ending or path.endswith(f".{ending}") for ending in selector)


def _first_match(overrides: Overrides, path: str, default: float) -> float:
    return next((value for pattern, value in overrides if pattern.match(path)), default)


def _invalid(key: str, wanted: str, value: object) -> AdapterError:
    return AdapterError(f"{key} must be {wanted}, not {value!r:.60}; correct its config")


def _rank(key: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_RANK:
        raise _invalid(key, f"a whole number from 1 to {MAX_RANK}", value)
    return value


def _alpha(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise _invalid(key, "a finite number", value)
    return float(value)


def _switch(config: Mapping[str, Any], key: str) -> bool:
    value = config.get(key)
    if value is not None and not isinstance(value, bool):
        raise _invalid(key, "true or false", value)
    return bool(value)


def _pattern(key: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError):
        raise _invalid(key, "a valid regular expression", text) from None


def _names(config: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = config.get(key) or ()
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise _invalid(key, "a string or a list of strings", value)
    return tuple(names)


def _selector(config: Mapping[str, Any], key: str) -> Selector:
    value = config.get(key)
    return _pattern(key, value) if isinstance(value, str) else _names(config, key)


def _overrides(config: Mapping[str, Any], key: str) -> Overrides:
    table = config.get(key) or {}
    if not isinstance(table, Mapping):
        raise _invalid(key, "a mapping from module names to numbers", table)
    number = _rank if key == "rank_pattern" else _alpha
    return tuple(
        (_pattern(key, rf"(?:.*\.)?(?:{name})$"), number(f"{key}[{name!r}]", value))
        for name, value in table.items()
    )


def _layers(value: object) -> frozenset[int]:
    layers = [value] if isinstance(value, int) else value or []
    if not isinstance(layers, list | tuple | range) or not all(type(n) is int for n in layers):
        raise _invalid("layers_to_transform", "a layer number or a list of them", value)
    return frozenset(layers)
