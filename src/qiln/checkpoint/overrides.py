"""A caller's changes to config.json."""

import json
from collections.abc import Mapping
from typing import Any

from qiln.errors import OptionError
from qiln.wording import first_line

LAYER_COUNT = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_OF_THE_WRAPPER = ("model_type", "architectures", "text_config")
# transformers lets the first name of each group stand for a family's own.
_SYNONYMS = (
    LAYER_COUNT,
    ("hidden_size", "n_embd", "d_model"),
    ("num_attention_heads", "n_head", "n_heads"),
    ("max_position_embeddings", "n_positions", "max_seq_len"),
)


def checked_overrides(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        plain: dict[str, Any] = json.loads(json.dumps(dict(overrides or {})))
    except (TypeError, ValueError) as error:
        raise OptionError(
            f"config_overrides maps names to JSON values: {first_line(error)}"
        ) from error
    return plain


def own_names(name: str, config: Mapping[str, Any]) -> list[str]:
    """How this config spells a setting; nothing, if it leaves the setting out."""
    group = next((group for group in _SYNONYMS if name in group), (name,))
    return [synonym for synonym in group if synonym in config]


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A model that wraps a text model has that one's settings changed too."""
    result = dict(config)
    if isinstance(inner := config.get("text_config"), Mapping):
        own = {name: value for name, value in overrides.items() if name not in _OF_THE_WRAPPER}
        result["text_config"] = overridden(inner, own)
    for name, value in overrides.items():
        result.update(dict.fromkeys(own_names(name, config) or [name], value))
        kinds = result.get("layer_types")
        if name in LAYER_COUNT and isinstance(value, int) and isinstance(kinds, list):
            result["layer_types"] = kinds[:value]
        for rope in ("rope_parameters", "rope_scaling"):  # where newer configs keep some settings
            if isinstance(result.get(rope), dict) and name in result[rope]:
                result[rope] = {**result[rope], name: value}
    return result
