"""From `config.json` to a ModelSpec. Needs no weights, so it can refuse before they are fetched."""

import difflib
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qiln.errors import CheckpointError, UnsupportedError
from qiln.models.config import Config
from qiln.models.families import FAMILIES
from qiln.models.names import WeightNames
from qiln.models.spec import ModelSpec

# These families began as code in their checkpoints, which still point to it.
_FORMERLY_REMOTE = {
    "falcon": "FalconForCausalLM",
    "mpt": "MPTForCausalLM",
    "phi": "PhiForCausalLM",
    "phi3": "Phi3ForCausalLM",
}

# Near relatives that spelling does not reveal.
_RELATIVES = {
    "RefinedWeb": "falcon",
    "RefinedWebModel": "falcon",
    "gemma3": "gemma3_text",
    "mixformer-sequential": "phi",
    "phi-msft": "phi",
    "qwen2_moe": "qwen3_moe",
}


@dataclass(frozen=True)
class Translation:
    spec: ModelSpec
    names: WeightNames
    settings: frozenset[str]  # the keys of config.json that count, whether or not it has them


def translate(config: Mapping[str, Any]) -> Translation:
    if not isinstance(config, Mapping):
        raise CheckpointError("config.json must hold a JSON object")
    settings = Config(config)
    family = _family_name(settings)
    _refuse_remote_code(settings, family)
    _refuse_quantised(settings)
    _refuse_other_tasks(settings)
    spec, names = FAMILIES[family](settings)
    return Translation(spec, names, frozenset(settings.keys_read))


def _family_name(config: Config) -> str:
    name = config.get("model_type")
    if not isinstance(name, str):
        config.reject("model_type", "the name of a model family, such as 'llama'")
    if name in FAMILIES:
        return name
    nearest = _RELATIVES.get(name) or next(
        iter(difflib.get_close_matches(name[:100].lower(), FAMILIES, n=1, cutoff=0.65)), None
    )
    cause = "is not supported"
    if config.get("auto_map"):
        cause = "needs the checkpoint's own code (auto_map), and Qiln never runs remote code"
    advice = f"the nearest supported family is {nearest!r}; " if nearest else ""
    advice += f"the families are {', '.join(FAMILIES)}"
    raise UnsupportedError(f"the model_type {reprlib.repr(name)} {cause}; {advice}")


def _refuse_remote_code(config: Config, family: str) -> None:
    target = config.mapping("auto_map").get("AutoModelForCausalLM")
    if target is not None and str(target).rpartition(".")[2] != _FORMERLY_REMOTE.get(family):
        raise UnsupportedError(
            f"config.json points to remote code (auto_map: {str(target)[:100]!r}), which Qiln "
            f"never runs; if the model is a plain {family}, remove auto_map from config.json"
        )


def _refuse_quantised(config: Config) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if settings := config.get(key):
            method = settings.get("quant_method") if isinstance(settings, Mapping) else None
            named = f"{key}: {reprlib.repr(method)}" if method else key
            raise UnsupportedError(
                f"the checkpoint is already quantised ({named}), and such weights are not read; "
                "use the model's float checkpoint: Qiln quantises it (weights=int4, mxfp6 or int8)"
            )


def _refuse_other_tasks(config: Config) -> None:
    classes = [str(name) for name in config.sequence("architectures") or ()]
    if classes and all("For" in name and "ForCausalLM" not in name for name in classes):
        config.refuse("architectures", "use a checkpoint that generates text (...ForCausalLM)")
    config.require("is_causal", True)
    for key in ("use_bidirectional_attention", "add_cross_attention", "is_encoder_decoder"):
        config.require(key, False)
    for key in ("pruned_heads", "per_layer_config"):
        config.require(key, {})
