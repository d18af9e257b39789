"""Where a wrapper's weights come from: a transformers model in memory, or a checkpoint."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from QEfficient._errors import NotOfferedError
from QEfficient._target import qeff_home, refuse_never_offered
from qiln import progress
from qiln.checkpoint.hub import Hub

_CUT_LAYERS = "Leaving out"  # how the checkpoint's and the adapters' notices begin

# These tell transformers how to hold a model in memory, which is not how Qiln reads it.
_LOADING_ONLY = (
    "attn_implementation", "device_map", "dtype", "low_cpu_mem_usage", "torch_dtype", "use_cache",
    "use_safetensors",
)  # fmt: skip
_REFUSED = (
    "config", "force_download", "gguf_file", "load_in_4bit", "load_in_8bit", "proxies",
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


def take_hub(kwargs: dict[str, Any]) -> Hub:
    """Removes the hub's options from a `from_pretrained` call's keywords."""
    tokens = [kwargs.pop(name, None) for name in ("token", "hf_token", "use_auth_token")]
    return Hub(
        next((token for token in tokens if isinstance(token, str)), None),
        kwargs.pop("revision", None),
        kwargs.pop("cache_dir", None),
        kwargs.pop("local_files_only", None),
    )


def config_overrides(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    refuse_never_offered(kwargs)
    for name in _REFUSED:
        if kwargs.get(name):
            raise NotOfferedError(
                f"from_pretrained does not take {name}; load the model with transformers, "
                "and pass it to the class"
            )
    if idle := [name for name in _LOADING_ONLY if name in kwargs]:
        progress.notice(f"no effect, as weights are read as they were saved: {', '.join(idle)}")
    consumed = (*_LOADING_ONLY, *_REFUSED, "trust_remote_code", "enable_qnn")
    return {name: value for name, value in kwargs.items() if name not in consumed}
