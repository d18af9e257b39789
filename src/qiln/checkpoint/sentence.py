"""Reads what sentence-transformers keeps beside a model: pooling, dense layers and prompts.

The settings come back as plain JSON, which `models.pooling` checks along with the config.
"""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from qiln.checkpoint.files import read_json, read_text
from qiln.checkpoint.weights import SINGLE_FILE, read_safetensors
from qiln.errors import CheckpointError, UnsupportedError

if TYPE_CHECKING:
    from qiln.tensor import Tensor

_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_MODES = ("cls", "max", "mean", "lasttoken")
# Settings that would change how a text is prepared for the model, or what the model is.
_MUST_BE_EMPTY = ("processing_kwargs", "query_length", "document_length", "query_expansion")
_NO_LIMIT = 10**9  # tokenizers state a far larger number when they have none


def read_modules(folder: Path) -> tuple[dict[str, Any], "dict[str, Tensor]"]:
    """The settings, and the dense layers' tensors under names such as "2_Dense.linear.bias"."""
    modules = _listed(folder)
    kinds = [kind for kind, _ in modules]
    pooled = kinds[:2] == ["Transformer", "Pooling"] and {*kinds[2:]} <= {"Dense", "Normalize"}
    if not (pooled or kinds == ["Transformer"]) or modules[0][1]:
        _refuse(
            folder / "modules.json",
            f"the modules {', '.join(kinds)}",
            "Qiln runs a Transformer in the top folder, then Pooling, then Dense and Normalize",
        )
    settings = _text_settings(folder)
    tensors: dict[str, Tensor] = {}
    if not pooled:  # a cross-encoder, whose head is in the model
        return settings, tensors
    settings |= _pooling(folder / modules[1][1] / "config.json")
    settings["steps"] = []
    for kind, path in modules[2:]:
        file = folder / path / "config.json"
        config = read_json(file, optional=kind == "Normalize") if path else {}
        for key in ("module_input_name", "module_output_name"):
            if config.get(key) not in (None, "sentence_embedding"):
                _refuse(file, f"{key} = {config[key]!r}", "it must be 'sentence_embedding'")
        settings["steps"].append({**config, "path": path} if kind == "Dense" else "normalize")
        if kind == "Dense":
            tensors |= {f"{path}.{name}": each for name, each in _weights(folder / path).items()}
    return settings, tensors


def _listed(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and subfolder. A class from elsewhere keeps its whole name."""
    file = folder / "modules.json"
    try:
        modules = [(each["type"], each["path"]) for each in json.loads(read_text(file))]
        if not all(re.fullmatch(r"(\d+_\w+)?", path) for _, path in modules):
            raise ValueError
        return [(re.sub(r"^sentence_transformers\.(\w+\.)*", "", k), path) for k, path in modules]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CheckpointError(
            f"{file} must list modules, each with a type and a path such as 1_Pooling; "
            "mend it or fetch it again"
        ) from error


def _text_settings(folder: Path) -> dict[str, Any]:
    file = folder / "sentence_bert_config.json"
    own = read_json(file, optional=True)
    for key in _MUST_BE_EMPTY:
        if own.get(key):
            _refuse(file, key, "Qiln gives the tokenizer each text as it is")
    if isinstance(own.get("modality_config"), dict) and "message" in own["modality_config"]:
        _refuse(file, "the message modality", "Qiln does not put texts to embed in a chat template")
    shared = read_json(folder / "config_sentence_transformers.json", optional=True)
    limit = read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    return {
        **{key: own.get(key) for key in ("max_seq_length", "do_lower_case")},
        **{key: shared.get(key) for key in ("prompts", "default_prompt_name", "truncate_dim")},
        "model_max_length": limit if isinstance(limit, int) and limit < _NO_LIMIT else None,
    }


def _pooling(file: Path) -> dict[str, Any]:
    config = read_json(file)
    modes = config.get("pooling_mode") or [m for key, m in _OLD_MODES.items() if config.get(key)]
    modes = (modes or ["mean"]) if isinstance(modes, list) else [modes]
    if len(modes) > 1 or modes[0] not in _MODES:
        named = " and ".join(map(str, modes))
        _refuse(file, f"the pooling {named}", f"Qiln pools by one of {', '.join(_MODES)}")
    return {"pooling": modes[0], "include_prompt": config.get("include_prompt", True)}


def _weights(folder: Path) -> "dict[str, Tensor]":
    if not (folder / SINGLE_FILE).exists():
        raise UnsupportedError(
            f"{folder} has no {SINGLE_FILE}; if it has pytorch_model.bin, a pickle that Qiln never "
            "opens, load the model with sentence-transformers and save it again"
        )
    return read_safetensors(folder / SINGLE_FILE)


def _refuse(file: Path, what: str, advice: str) -> NoReturn:
    raise UnsupportedError(f"{file} has {what[:200]}, which is not supported; {advice}")
