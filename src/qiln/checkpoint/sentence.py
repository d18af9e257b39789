"""Reads what sentence-transformers keeps beside a model: pooling, dense layers and prompts.

The settings come back as plain JSON, which `models.pooling` checks along with the config.
"""

import json
import re
from collections.abc import Collection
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
# The file has had other names.
_OWN_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# What it may pass to transformers for loading, where that changes no result.
_HARMLESS = {
    "model": ("dtype", "torch_dtype", "attn_implementation", "device_map", "add_pooling_layer"),
    "tokenizer": ("padding_side", "use_fast", "model_max_length", "truncation_side"),
}
_AFTER_POOLING = re.compile(r"(Dense |Normalize )*(Dense LayerNorm (Dense |Normalize )*)?")
_NO_LIMIT = 10**9  # tokenizers state a far larger number when they have none


def read_modules(
    folder: Path, files: Collection[str]
) -> tuple[dict[str, Any], "dict[str, Tensor]"]:
    """The settings, and the dense layers' tensors under names such as "2_Dense.linear.bias".

    `files` are the folder's `pooling_files`.
    """
    if "modules.json" not in files:  # nothing else tells whether the vectors are normalised
        pools = any("_Pooling/" in name for name in files)
        return {"unlisted": min(files), **({"pooling": None} if pools else {})}, {}
    modules = _listed(folder)
    kinds = [kind for kind, _ in modules]
    pooled = kinds[:2] == ["Transformer", "Pooling"] and _AFTER_POOLING.fullmatch(
        "".join(f"{kind} " for kind in kinds[2:])
    )
    if not (pooled or kinds in (["Transformer"], ["Transformer", "LogitScore"])) or modules[0][1]:
        _refuse(
            folder / "modules.json",
            f"the modules {', '.join(kinds)}",
            "Qiln runs a Transformer in the top folder, then LogitScore, or else Pooling, then "
            "Dense and Normalize, with one LayerNorm after a Dense",
        )
    last = read_json(folder / modules[-1][1] / "config.json", optional=True) if modules[1:] else {}
    scores = kinds[-1] == "Dense" and last.get("module_output_name") == "scores"
    settings = _text_settings(folder, bool(pooled), embeds=bool(pooled) and not scores)
    tensors: dict[str, Tensor] = {}
    if kinds[-1] == "LogitScore":
        settings["logit_score"] = last
    if not pooled:  # a cross-encoder, whose head is in the model
        return settings, tensors
    settings |= _pooling(folder / modules[1][1] / "config.json")
    settings |= {"steps": [], **({"scores": True} if scores else {})}
    for kind, path in modules[2:]:
        file = folder / path / "config.json"
        config = read_json(file, optional=kind == "Normalize") if path else {}
        for key in ("module_input_name", "module_output_name"):
            is_score = scores and path == modules[-1][1] and key == "module_output_name"
            if config.get(key) not in (None, "sentence_embedding") and not is_score:
                _refuse(file, f"{key} = {config[key]!r}", "it must be 'sentence_embedding'")
        if kind == "LayerNorm":
            if settings["steps"][-1].get("use_residual"):
                _refuse(file, "a Dense with use_residual before it", "Qiln would add that later")
            settings["norm"], settings["steps"][-1]["norm"] = path, True
        else:
            settings["steps"].append({**config, "path": path} if kind == "Dense" else "normalize")
        if kind != "Normalize":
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


def _text_settings(folder: Path, pooled: bool, embeds: bool) -> dict[str, Any]:
    paths = [folder / name for name in _OWN_FILES]
    file = next(filter(Path.exists, paths), paths[0])
    own = read_json(file, optional=True)
    messages = {} if embeds else _message_settings(file, own)
    for key in _MUST_BE_EMPTY:
        if own.get(key):
            _refuse(file, key, "Qiln gives the tokenizer each text as it is")
    modalities = own.get("modality_config")
    if embeds and isinstance(modalities, dict) and "message" in modalities:
        _refuse(file, "the message modality", "Qiln does not put texts to embed in a chat template")
    if pooled:
        _require_last_hidden_state(file, own)
    shared = read_json(folder / "config_sentence_transformers.json", optional=True)
    _arguments(file, own, "model")
    given = _arguments(file, own, "tokenizer")
    tokenizer = read_json(folder / "tokenizer_config.json", optional=True) | given
    limit = tokenizer.get("model_max_length")
    if "model_max_length" in given:
        own["max_seq_length"] = limit
    changes = _arguments(file, own, "config")
    return {
        **messages,
        **({"config_args": changes} if changes else {}),
        "truncation_side": tokenizer.get("truncation_side"),
        **{key: own.get(key) for key in ("max_seq_length", "do_lower_case")},
        **{key: shared.get(key) for key in ("prompts", "default_prompt_name", "truncate_dim")},
        "model_max_length": limit if isinstance(limit, int) and limit < _NO_LIMIT else None,
    }


def _message_settings(file: Path, own: dict[str, Any]) -> dict[str, Any]:
    """Whether a cross-encoder's pairs go into its chat template. Takes that template's settings."""
    modalities, given = own.get("modality_config"), own.get("processing_kwargs")
    variables = given.pop("chat_template", {}) if isinstance(given, dict) else {}
    if not isinstance(variables, dict) or not isinstance(variables.get("chat_template", ""), str):
        raise CheckpointError(f"processing_kwargs in {file} is damaged; mend it or fetch it again")
    if sizes := variables.keys() & {"max_length", "truncation", "padding", "restore_suffix"}:
        _refuse(file, f"chat_template.{min(sizes)}", "ctx_len and truncate decide the length")
    form = ""
    if isinstance(modalities, dict):
        message = modalities.get("message")
        form = message.get("format", "auto") if isinstance(message, dict) else "none"
    return {"message_form": form, "template_settings": variables}


def _require_last_hidden_state(file: Path, own: dict[str, Any]) -> None:
    modalities = own.get("modality_config")
    text = modalities.get("text") if isinstance(modalities, dict) else None
    stated = {**own, **text} if isinstance(text, dict) else own
    for key, usual in (
        ("transformer_task", "feature-extraction"),
        ("module_output_name", "token_embeddings"),
        ("method", "forward"),
        ("method_output_name", "last_hidden_state"),
    ):
        if stated.get(key, usual) != usual:
            _refuse(file, f"{key} = {stated[key]!r}", "Qiln pools the last layer's output")


def _arguments(file: Path, own: dict[str, Any], kind: str) -> dict[str, Any]:
    """The keywords with which the library loads the model, its tokenizer or its config."""
    keys = f"{kind}_args", f"{'processor' if kind == 'tokenizer' else kind}_kwargs"
    key = next((key for key in keys if key in own), keys[0])
    if not isinstance(given := own.get(key) or {}, dict):
        raise CheckpointError(f"{key} in {file} must be an object; mend it or fetch it again")
    given = {name: value for name, value in given.items() if name != "trust_remote_code"}
    if others := given.keys() - _HARMLESS.get(kind, given):
        _refuse(file, f"{key}.{min(others)}", f"put that setting into the {kind}'s own files")
    return given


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
