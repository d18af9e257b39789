"""All that Qiln knows of older formats. Each file takes stored data one version forward.

Readers migrate in memory, so what a user has stored is never rewritten.
"""

from importlib import import_module
from typing import Any

from qiln.store.cache import FORMAT_VERSION


def current_info(info: Any, version: int) -> Any:
    """A `ModelInfo` as JSON, from that format version. Damage shows as a ValueError."""
    try:
        for step in range(version, FORMAT_VERSION):
            info = import_module(f"{__name__}.format_{step}").next_info(info)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its model is not described as in format {version}") from error
    return info
