"""Carries on with an `--output` file of format 1 or 2 in the number formats that it began in.

The keys of those results leave out the CPU's defaults, which were not today's.
"""

from collections.abc import Mapping
from itertools import product
from typing import Any, Protocol

from qiln.progress import notice

_DEFAULTS = {2: {"weights": "q6", "kv": "float16"}, 1: {"weights": "mxfp6", "kv": "float16"}}


class Settings(Protocol):
    """What decides a run's results, besides its prompts."""

    @property
    def options(self) -> Mapping[str, Any]: ...

    @property
    def has_cpu_defaults(self) -> bool: ...

    def is_quantised(self) -> bool: ...

    def digest(self, options: Mapping[str, Any], adapter_tokenizers: bool = True) -> str: ...


def older_keys(settings: Settings) -> dict[str, int]:
    """Those that the same run may have had, each with its format version."""
    given, keys = settings.options, {}
    for version, defaults in _DEFAULTS.items():
        same = [k for k, v in defaults.items() if settings.has_cpu_defaults and given.get(k) == v]
        for left_out in product(*((None, name) for name in same)):
            options = {name: value for name, value in given.items() if name not in left_out}
            if version == 2 and settings.has_cpu_defaults and "weights" not in options:
                options["default weights"] = defaults["weights"]
            keys[settings.digest(options, adapter_tokenizers=version > 1)] = version
    return keys


def options_to_go_on_with(settings: Settings, version: int) -> dict[str, str]:
    """What `LLM` needs, for a file that has one of those keys."""
    if version == 1 and settings.digest({}) != settings.digest({}, adapter_tokenizers=False):
        notice("its earlier results did not use the adapters' own tokenizers; the new ones do")
    defaults = _DEFAULTS[version] if settings.has_cpu_defaults else {}
    needed = {name: value for name, value in defaults.items() if name not in settings.options}
    if "weights" in needed and settings.is_quantised():  # then as now, it keeps its own values
        del needed["weights"]
    if needed:
        formats = " and ".join(f"{name}={value}" for name, value in needed.items())
        notice(f"it was begun when the defaults were {formats}, so it goes on with those")
    return needed
