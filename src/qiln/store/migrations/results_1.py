"""Carries on with an `--output` file of format 1, which Qiln 0.1 wrote.

The file is not rewritten, and its new results are made as 0.1 would have made them.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from qiln.progress import notice

_DEFAULT_WEIGHTS = "mxfp6"  # on the CPU; the digests left the default out
RECORD_START = b'{"line": '


class Settings(Protocol):
    """What decides a run's results, besides its prompts."""

    @property
    def options(self) -> Mapping[str, Any]: ...

    @property
    def default_weights(self) -> str | None: ...

    def digest(self, options: Mapping[str, Any], adapter_tokenizers: bool = True) -> str: ...


def goes_on_as_json_lines(path: str) -> bool:
    """Format 1 is JSON Lines under any name, even one that now asks for a table."""
    with suppress(OSError):
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            if file.read(len(RECORD_START)) == RECORD_START:
                if Path(path).suffix.lower() not in (".jsonl", ".ndjson", ".json"):
                    notice(f"{path} was begun as JSON Lines, and goes on so")
                return True
    return False


def settings_keys(settings: Settings) -> list[str]:
    """The keys under which format 1 may have saved results of the same settings."""
    options = dict(settings.options)
    keys = [settings.digest(options, adapter_tokenizers=False)]
    if options.get("weights") == _DEFAULT_WEIGHTS and options.get("target", "cpu") == "cpu":
        del options["weights"]
        keys.append(settings.digest(options, adapter_tokenizers=False))
    return keys


def options_to_go_on_with(settings: Settings) -> dict[str, Any]:
    """For a file that has one of those keys: what `LLM` needs to give the same results."""
    if settings.digest({}) != settings.digest({}, adapter_tokenizers=False):
        notice("its earlier results did not use the adapters' own tokenizers; the new ones do")
    if settings.default_weights in (None, _DEFAULT_WEIGHTS):
        return {}
    notice(f"it was begun when the default weights were {_DEFAULT_WEIGHTS}, so it needs those")
    return {"weights": _DEFAULT_WEIGHTS}
