"""Whatever decides a run's results besides its prompts, so that an output file never mixes two."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qiln.adapters.reader import adapter_content_key
from qiln.checkpoint.hub import Hub
from qiln.pipeline import content_key, stage_of
from qiln.store.cache import Cache
from qiln.store.digests import digest_of, file_digest
from qiln.targets.cpu import DEFAULT_WEIGHTS

# Without ctx_len, so that a prompt that was too long can be tried again in a larger context.
_DECIDES_RESULTS = ("target", "weights", "kv", "system")
_TEXT_OR_FILE = ("chat_template", "calibration")


class RunSettings:
    """Files count by their content. No model is downloaded, since it may run elsewhere."""

    def __init__(self, llm_arguments: Mapping[str, Any], system: str | None = None) -> None:
        self._arguments = {**llm_arguments, "system": system}

    def key(self) -> str:
        default = self.default_weights
        return self.digest({**self.options, **({"default weights": default} if default else {})})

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
    def default_weights(self) -> str | None:
        """The CPU's default format, if the run leaves the choice to it."""
        given = self._arguments.get
        is_unchosen = given("target") in (None, "cpu") and given("weights") is None
        return DEFAULT_WEIGHTS if is_unchosen and stage_of(given("model")) != "package" else None

    def digest(self, options: Mapping[str, Any], adapter_tokenizers: bool = True) -> str:
        arguments = self._arguments
        model = content_key(arguments["model"], model_hub(arguments))
        adapters = {
            name: adapter_content_key(source, adapters_hub(arguments), adapter_tokenizers)
            for name, source in arguments.get("adapters", {}).items()
        }
        return digest_of([model, adapters, arguments.get("config_overrides"), options])


def model_hub(llm_arguments: Mapping[str, Any]) -> Hub:
    return Hub(*map(llm_arguments.get, ("token", "revision", "cache_dir", "offline")))


def adapters_hub(llm_arguments: Mapping[str, Any]) -> Hub:
    """The revision is the model's alone."""
    return model_hub({**llm_arguments, "revision": None})
