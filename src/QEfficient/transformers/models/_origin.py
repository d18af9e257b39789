"""Where a wrapper's weights come from: a transformers model in memory, or a checkpoint."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from QEfficient._errors import NotOfferedError, UsageError, optional_library
from QEfficient._keywords import sift
from QEfficient._target import PathLike, pass_over_remote_code, qeff_home, refuse_never_offered
from qiln import progress
from qiln.checkpoint.hub import Hub, open_repository
from qiln.checkpoint.layout import CONFIG
from qiln.checkpoint.overrides import LAYER_COUNT
from qiln.store.cache import Cache

_CUT_LAYERS = "Leaving out"  # how the checkpoint's and the adapters' notices begin

# These tell transformers how to hold a model in memory, which is not how Qiln reads it.
_LOADING_ONLY = (
    "attn_implementation", "device_map", "dtype", "ignore_mismatched_sizes", "low_cpu_mem_usage",
    "torch_dtype", "use_cache", "use_safetensors",
)  # fmt: skip
_REFUSED = (
    "force_download", "load_in_4bit", "load_in_8bit", "proxies",
    "quantization_config", "state_dict", "subfolder", "variant",
)  # fmt: skip


@dataclass(frozen=True)
class Origin:
    model: Any
    hub: Hub = field(default_factory=Hub)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set, repr=False)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """The weights are read for each stage, but what is left out of them is said only once."""

        def is_news(record: logging.LogRecord) -> bool:
            message = record.getMessage()
            topic = _CUT_LAYERS if message.startswith(_CUT_LAYERS) else message
            if topic in self._said:
                return False
            if topic == _CUT_LAYERS or "config override" in topic:
                self._said.add(topic)
            return True

        progress.logger.addFilter(is_news)
        try:
            with qeff_home():
                yield
        finally:
            progress.logger.removeFilter(is_news)

    def model_name(self, config: Mapping[str, Any]) -> str:
        if not isinstance(self.model, str):
            return type(self.model).__name__
        name = str(next(iter(config.get("architectures") or ()), ""))
        return name if name.isidentifier() else str(config["model_type"])


def onnx_path_for(export_dir: PathLike | None, model_name: str, key: str) -> Path:
    """As upstream does, it adds the model's hash to the folder's name."""
    with qeff_home():
        stem = Cache().root / f"QEff{model_name}" if export_dir is None else export_dir
    return Path(f"{os.path.abspath(os.path.expanduser(stem))}-{key}") / f"{model_name}.onnx"


def take_hub(kwargs: dict[str, Any]) -> Hub:
    """Removes the hub's options from a `from_pretrained` call's keywords."""
    tokens = [kwargs.pop(name, None) for name in ("token", "hf_token", "use_auth_token")]
    return Hub(
        next((token for token in tokens if isinstance(token, str)), None),
        kwargs.pop("revision", None),
        kwargs.pop("cache_dir", None),
        kwargs.pop("local_files_only", None),
    )


def take_origin(name: PathLike, kwargs: dict[str, Any]) -> Origin:
    """From a `from_pretrained` call's keywords, once the class has taken its own."""
    model, hub, config = os.fspath(name), take_hub(kwargs), kwargs.pop("config", None)
    if file := kwargs.pop("gguf_file", None):
        if config is not None:
            raise NotOfferedError("config cannot go with gguf_file; give each setting as a keyword")
        is_folder = os.path.isdir(os.path.expanduser(model))
        model = os.path.join(model, file) if is_folder else f"{model}:{file}"
    changes = {} if config is None else _differences(config, model, hub)
    return Origin(model, hub, changes | config_overrides(kwargs))


def _differences(config: Any, model: str, hub: Hub) -> dict[str, Any]:
    """From the checkpoint's config as transformers reads it, so that defaults are no change."""
    if not hasattr(config, "to_json_string"):
        raise UsageError(f"config must be a transformers config, not a {type(config).__name__}")
    repository = open_repository(model, hub)
    repository.fetch([CONFIG])
    stored = optional_library("transformers").AutoConfig.from_pretrained(
        repository.folder, trust_remote_code=False
    )
    old, new = (json.loads(each.to_json_string(use_diff=False)) for each in (stored, config))
    changes = _changed(old, new)
    if changes.pop("text_config", None):  # overrides reach a wrapped text model by themselves
        changes |= _changed(old.get("text_config") or {}, new["text_config"])
    if (tower := changes.get("vision_config")) and not _changed(
        old.get("vision_config") or {}, tower
    ):
        del changes["vision_config"]
    # The number of layers comes last, since it cuts the lists that have an entry for each.
    return dict(sorted(changes.items(), key=lambda change: change[0] in LAYER_COUNT))


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    incidental = (*_LOADING_ONLY, "_name_or_path", "transformers_version")
    return {k: v for k, v in new.items() if k not in incidental and old.get(k) != v}


def config_overrides(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    kwargs = sift(kwargs)
    pass_over_remote_code(kwargs)
    refuse_never_offered(kwargs)
    for name in _REFUSED:
        if kwargs.get(name):
            raise NotOfferedError(
                f"from_pretrained does not take {name}; load the model with transformers, "
                "and pass it to the class"
            )
    if idle := [name for name in _LOADING_ONLY if name in kwargs]:
        progress.notice(f"no effect, as weights are read as they were saved: {', '.join(idle)}")
    consumed = (*_LOADING_ONLY, *_REFUSED, "enable_qnn")
    return {name: value for name, value in kwargs.items() if name not in consumed}
