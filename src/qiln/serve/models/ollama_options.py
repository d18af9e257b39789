"""Ollama's `options`, which are also a stored model's parameters."""

from collections.abc import Mapping
from typing import Any

from qiln.engine.sampling.settings import Sampling
from qiln.errors import RequestError
from qiln.serve.log import passing_over

NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
}
_WHOLE = ("top_k", "seed", "max_tokens")
# With these values, they ask for what Qiln does anyway.
_NEUTRAL = {"typical_p": 1, "tfs_z": 1, "mirostat": 0, "repeat_last_n": -1}


def sampling_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """Under `Sampling`'s names, and checked."""
    settings = {}
    for option, value in options.items():
        if value is None or option == "num_ctx" or (option, value) == ("repeat_last_n", 0):
            continue
        if (name := NAMES.get(option)) is None:
            if _NEUTRAL.get(option) != value:
                passing_over("Ollama's option", option)
            continue
        if name in _WHOLE and isinstance(value, float) and value.is_integer():
            value = int(value)
        if name in _WHOLE and isinstance(value, int) and value < (name != "seed"):
            value = 0 if name == "top_k" else None  # no limit, or any seed
        if name != "top_p" or value != 0:  # which the server takes for greedy
            try:
                Sampling.parse({name: value})
            except RequestError as error:
                raise RequestError(f"options.{option}: {error}") from None
        settings[name] = value
    if options.get("repeat_last_n") == 0:
        settings.update(repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0)
    return settings
