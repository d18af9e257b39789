"""Whatever decides a run's results besides its prompts, so that an output file never mixes two."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qiln.adapters.reader import adapter_content_key
from qiln.checkpoint.hub import Hub
from qiln.pipeline import content_key, recipe_for, stage_of
from qiln.store.cache import Cache
from qiln.store.digests import digest_of, file_digest
from qiln.store.manifest import read_export

# Without ctx_len, so that a prompt that was too long can be tried again in a larger context.
_DECIDES_RESULTS = ("target", "weights", "kv", "system")
_TEXT_OR_FILE = ("chat_template", "calibration")
_CPU_DEFAULTS = "measured"  # a release that changes them changes this, and adds a migration


class RunSettings:
    """Files count by their content. No model is downloaded, since it may run elsewhere."""

    def __init__(self, llm_arguments: Mapping[str, Any], system: str | None = None) -> None:
        self._arguments, self._hub = {**llm_arguments, "system": system}, Hub.among(llm_arguments)

    def key(self) -> str:
        takes_one = self.has_cpu_defaults and not self.options.keys() >= {"weights", "kv"}
        return self.digest({**self.options, **({"defaults": _CPU_DEFAULTS} if takes_one else {})})

    @property
    def options(self) -> dict[str, Any]:
        given = {name: value for name, value in self._arguments.items() if value is not None}
        options = {name: given[name] for name in _DECIDES_RESULTS if name in given}
        for name in _TEXT_OR_FILE:
            if (value := given.get(name)) is not None:
                is_file = os.path.isfile(value)
                options[name] = file_digest(Path(value), Cache().digests) if is_file else value
        return options

    @property
    def has_cpu_defaults(self) -> bool:
        """Whether they decide the formats that the run does not name."""
        given = self._arguments.get
        return given("target") in (None, "cpu") and stage_of(given("model")) != "package"

    def is_quantised(self) -> bool:
        """This alone may download the model."""
        model = self._arguments["model"]
        source = read_export(model) if stage_of(model) else recipe_for(model, hub=self._hub).model
        return bool(source.info.packed_bits)

    def digest(self, options: Mapping[str, Any], adapter_tokenizers: bool = True) -> str:
        arguments, hub = self._arguments, replace(self._hub, revision=None)  # that is the model's
        adapters = {
            name: adapter_content_key(source, hub, adapter_tokenizers)
            for name, source in arguments.get("adapters", {}).items()
        }
        return digest_of([self._model_key, adapters, arguments.get("config_overrides"), options])

    @cached_property
    def _model_key(self) -> str:
        return content_key(self._arguments["model"], self._hub)
