"""PEFT's `adapter_config.json`: each setting is honoured, harmless at inference, or refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from time import thread_time
from typing import Any

from qiln.errors import AdapterError
from qiln.inputs import whole_number
from qiln.progress import notice

MAX_RANK = 4096
MATCH_SECONDS = 2.0  # of processor time, so a busy machine changes nothing
_MOST_REPEATS = 10**5
_MOST_TOKENS = 2**22
MERGE_ADVICE = "merge it into its base model with PEFT's merge_and_unload(), and load that model"

HONOURED = frozenset({
    "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform",
    "layers_pattern", "init_lora_weights", "ensure_weight_tying", "target_modules_to_tie",
    "use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "task_type",
    "bias",  # trained biases show as tensors; many models have none
})  # fmt: skip

# These describe the adapter, or steer training, loading or the first values of A and B.
HARMLESS = frozenset({
    "auto_mapping", "peft_version", "base_model_name_or_path", "revision",
    "inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size",
    "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config",
    "velora_config", "modules_to_tie",
    "fan_in_fan_out",  # only says how the base weight is stored: A and B are laid out alike
})  # fmt: skip

REFUSED = {
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's parallel layers",
}

# PEFT ignores a setting that it does not know, and trainers add their own. But one that is named as
# PEFT names its methods, or that comes from a later PEFT than this, may well change the maths.
_LATEST_PEFT = (0, 22)
_LIKE_A_METHOD = re.compile(r"use_.*|.*_config")
_BOOKKEEPING = re.compile(
    r"(unsloth|axolotl|llamafactory|trl|swift|lorap|train|bnb|_).*"
    r"|quantization_config|use_(cache|reentrant|gradient_checkpointing)"
)

# The other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the base weights.
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")

_rank = partial(whole_number, error=AdapterError, low=1, high=MAX_RANK)


class TimeLimit:
    """Shared by all the matches of one config, since many slow ones add up."""

    spent = 0.0


class Pattern:
    """A regular expression with a time limit, so that no adapter can freeze a server."""

    def __init__(self, key: str, text: str, limit: TimeLimit) -> None:
        import regex  # slow to import, and most adapters only list names

        self._limit = limit
        try:
            # `regex` unrolls counted repeats as it compiles, which no timeout covers.
            if math.prod(int(n) or 1 for n in regex.findall(r"\{(\d+)", text)) > _MOST_REPEATS:
                raise OverflowError
            self._compiled = regex.compile(text)
        except (regex.error, OverflowError, RecursionError, ValueError):
            raise _invalid(key, "a valid regular expression", text) from None

    def match(self, path: str, *, whole: bool = False) -> Any:
        began, match = thread_time(), self._compiled.fullmatch if whole else self._compiled.match
        try:
            return match(path, timeout=max(MATCH_SECONDS - self._limit.spent, 0), concurrent=True)
        except TimeoutError:
            raise AdapterError(
                f"the regular expressions in its config take over {MATCH_SECONDS:g} s to "
                "match this model's module names; simplify them, or list the names instead"
            ) from None
        finally:
            self._limit.spent += thread_time() - began


Selector = Pattern | tuple[str, ...]  # a whole-path pattern, or endings of paths
Overrides = tuple[tuple[Pattern, float], ...]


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
    layer_finders: tuple[Pattern, ...]
    tied: bool  # PEFT then adapts the embedding and the head, whichever of them is named
    dora: bool
    lora_bias: bool
    saved: tuple[str, ...]  # endings of the paths of modules that were trained in full
    tokens: Mapping[str, tuple[int, ...]]  # by the ending of a path; "" is the embedding
    classifies: bool
    peft_version: tuple[int, ...]  # empty before 0.18, which began to record it

    def saves(self, path: str) -> bool:
        return any(f".{ending}." in f".{path}." for ending in self.saved)

    def tokens_of(self, path: str, is_embedding: bool) -> tuple[int, ...]:
        named = (ids for ending, ids in self.tokens.items() if _selects((ending,), path))
        return next(named, self.tokens.get("", ()) if is_embedding else ())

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
        if not self.layers or isinstance(self.modules, Pattern) or path in self.modules:
            return True
        found = next(filter(None, (finder.match(path) for finder in self.layer_finders)), None)
        return found is not None and int(found["layer"] or -1) in self.layers


def parse_settings(config: Mapping[str, Any]) -> LoraSettings:
    _refuse_unsupported(config)
    targets = config.get("target_modules")
    chosen_by_peft = (targets is None and not config.get("target_parameters")) or (
        isinstance(targets, str) and targets.lower() == "all-linear"
    )
    limit, layers = TimeLimit(), _layers(config.get("layers_to_transform"))
    finders = [rf"(?:.*?\.)??{n}\.(?P<layer>\d+)\." for n in _names(config, "layers_pattern")]
    if layers and not finders:
        finders = [r".*?\.(?P<layer>\d+)\."]
    return LoraSettings(
        rank=_rank("r", config.get("r", 8)),
        alpha=_alpha("lora_alpha", config.get("lora_alpha", 8)),
        rank_stabilised=_switch(config, "use_rslora"),
        ranks=_overrides(config, "rank_pattern", limit),
        alphas=_overrides(config, "alpha_pattern", limit),
        modules=None if chosen_by_peft else _selector(config, "target_modules", limit),
        parameters=_names(config, "target_parameters"),
        excluded=_selector(config, "exclude_modules", limit),
        layers=layers,
        layer_finders=tuple(Pattern("layers_pattern", finder, limit) for finder in finders),
        tied=_switch(config, "ensure_weight_tying"),
        dora=_switch(config, "use_dora"),
        lora_bias=_switch(config, "lora_bias"),
        saved=_names(config, "modules_to_save"),
        tokens=_tokens(config.get("trainable_token_indices") or {}),
        classifies=config.get("task_type") == "SEQ_CLS",
        peft_version=_peft_version(config),
    )


def _peft_version(config: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", str(config.get("peft_version")))[:3]))


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    method = config.get("peft_type")
    method = getattr(method, "value", method)  # an enum, in a config held in memory
    if method not in (None, "LORA"):
        raise AdapterError(f"its peft_type is {method!r}, and only LORA is read; {MERGE_ADVICE}")
    version, passed_over = _peft_version(config)[:2], []
    for key, value in config.items():
        is_off = value is None or value is False or value == []
        if is_off or key in HONOURED or key in HARMLESS:
            continue
        if key in REFUSED:
            raise AdapterError(f"it uses {REFUSED[key]} ({key}), which Qiln lacks; {MERGE_ADVICE}")
        may_matter = version > _LATEST_PEFT or _LIKE_A_METHOD.fullmatch(str(key))
        if value != {} and may_matter and not _BOOKKEEPING.fullmatch(str(key)):
            raise AdapterError(
                f"it sets {key!r}, which Qiln does not know; remove that setting if it has no "
                f"effect at inference, or {MERGE_ADVICE}"
            )
        passed_over.append(f"{key!s:.60}")
    if passed_over:
        notice(f"Passing over {', '.join(passed_over[:8])} in an adapter's config, as PEFT does.")
    init = config.get("init_lora_weights")
    if isinstance(init, str) and init.lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights={init!r} changes the base weights too; save it as plain LoRA with "
            f"PEFT's path_initial_model_for_weight_conversion, or {MERGE_ADVICE}"
        )


def _selects(selector: Selector, path: str) -> bool:
    if isinstance(selector, Pattern):
        return selector.match(path, whole=True) is not None
    return any(path == ending or path.endswith(f".{ending}") for ending in selector)


def _first_match(overrides: Overrides, path: str, default: float) -> float:
    return next((value for pattern, value in overrides if pattern.match(path)), default)


def _invalid(key: str, wanted: str, value: object) -> AdapterError:
    return AdapterError(f"{key} must be {wanted}, not {value!r:.60}; correct its config")


def _alpha(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise _invalid(key, "a finite number", value)
    return float(value)


def _switch(config: Mapping[str, Any], key: str) -> bool:
    value = config.get(key)
    if value is not None and not isinstance(value, bool):
        raise _invalid(key, "true or false", value)
    return bool(value)


def _names(config: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = config.get(key) or ()
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise _invalid(key, "a string or a list of strings", value)
    return tuple(names)


def _selector(config: Mapping[str, Any], key: str, limit: TimeLimit) -> Selector:
    value = config.get(key)
    return Pattern(key, value, limit) if isinstance(value, str) else _names(config, key)


def _overrides(config: Mapping[str, Any], key: str, limit: TimeLimit) -> Overrides:
    table = config.get(key) or {}
    if not isinstance(table, Mapping):
        raise _invalid(key, "a mapping from module names to numbers", table)
    number = _rank if key == "rank_pattern" else _alpha
    return tuple(
        (Pattern(key, rf"(?:.*\.)?(?:{name})$", limit), number(f"{key}[{name!r}]", value))
        for name, value in table.items()
    )


def _tokens(value: Any) -> dict[str, tuple[int, ...]]:
    key, table = "trainable_token_indices", value if isinstance(value, Mapping) else {"": value}
    if not all(isinstance(ids, list | tuple | range) for ids in table.values()):
        raise _invalid(key, "a list of token ids, or a mapping from module names to lists", value)
    return {
        str(name): tuple(whole_number(key, each, AdapterError, 0, _MOST_TOKENS) for each in ids)
        for name, ids in table.items()
    }


def _layers(value: object) -> frozenset[int]:
    layers = [value] if isinstance(value, int) else value or []
    if not isinstance(layers, list | tuple | range) or not all(type(n) is int for n in layers):
        raise _invalid("layers_to_transform", "a layer number or a list of them", value)
    return frozenset(layers)
