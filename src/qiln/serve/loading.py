"""Opens a server's models, each with those of the flags that it can use."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from qiln.errors import UnsuitedOption
from qiln.llm import LLM
from qiln.progress import notice

_GOES_WITH = {"prefix_cache_dir": "prefix_cache_size", "speculate": "draft_tokens"}


def open_models(arguments: Sequence[Mapping[str, Any]], opened: ExitStack) -> dict[str, LLM]:
    """`arguments` has `LLM`'s for each model. An option that none of them can use is refused."""
    models: dict[str, LLM] = {}
    takers = {name: {a["model"] for a in arguments if name in a} for a in arguments for name in a}
    for given in map(dict, arguments):
        model = given["model"]
        while model not in models:
            try:
                models[model] = opened.enter_context(LLM(**given))
            except UnsuitedOption as error:
                option, instead = error.option, error.instead
                if not takers.get(option, set()) > {model}:
                    raise
                takers[option].remove(model)
                given.pop(_GOES_WITH.get(option, ""), None)
                given[option] = instead
                outcome = "" if instead is None else f", which takes {instead}"
                notice(f"--{option.replace('_', '-')} does not apply to {model}{outcome}")
    return models
