"""Opens models, each with those of the flags that it can use, and says what memory they take."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from math import prod
from typing import Any, TypeVar

from qiln.checkpoint.hub import Hub
from qiln.errors import QilnError, UnsuitedOption
from qiln.llm import LLM
from qiln.options import OPTION_NAMES, Options
from qiln.pipeline import cached_package
from qiln.pipeline.library import Stored, file_bytes
from qiln.progress import notice
from qiln.serve.models.offer import Offer
from qiln.store.artifacts import Package
from qiln.store.library import Library
from qiln.targets.cpu.run.resources import kv_bytes_per_token

_T = TypeVar("_T")
_GOES_WITH = {"prefix_cache_dir": "prefix_cache_size", "speculate": "draft_tokens"}
_USUAL_TOKENS = 4096  # of KV, which is set aside for a model before it has used any
_TOKENIZER_GROWTH = 10  # in memory, over its file


def with_suitable_options(
    name: str, arguments: dict[str, Any], optional: Collection[str], use: Callable[..., _T]
) -> _T:
    """Calls `use` with the arguments. Optional ones that do not suit are changed in place."""
    left = set(optional)
    while True:
        try:
            return use(**arguments)
        except UnsuitedOption as error:
            option, instead = error.option, error.instead
            if option not in left:
                raise
            left.remove(option)
            arguments.pop(_GOES_WITH.get(option, ""), None)
            arguments[option] = instead
            outcome = "" if instead is None else f", which takes {instead}"
            notice(f"--{option.replace('_', '-')} does not apply to {name}{outcome}")


def open_models(
    offers: Sequence[Offer], flags: Collection[str], opened: ExitStack
) -> list[tuple[Offer, LLM]]:
    """In this process. One of the flags that none of them can use is refused."""
    models = []
    takers = {flag: {o.name for o in offers if flag in o.optional} for flag in flags}
    for offer in offers:
        if offer.ollama:
            offer.ollama.prepare()
        arguments = dict(offer.arguments)
        optional = [option for option in offer.optional if takers.get(option) != {offer.name}]
        llm = with_suitable_options(offer.name, arguments, optional, LLM)
        models.append((offer, opened.enter_context(llm)))
        for flag, names in takers.items():
            if arguments.get(flag) != offer.arguments.get(flag):
                names.discard(offer.name)
    return models


def compiled(arguments: Mapping[str, Any]) -> Package | None:
    """The model's own package, if the cache has it."""
    with suppress(QilnError):  # compiling will say what is wrong
        options = Options.parse(**{k: v for k, v in arguments.items() if k in OPTION_NAMES})
        hub = Hub.among({**arguments, "offline": True})
        return cached_package(arguments["model"], options, hub, arguments.get("config_overrides"))
    return None


def disable_word_cache(llm: LLM) -> None:
    """The tokenizer's library caches words in each thread, and keeps them after it has gone."""
    for tokenizer in filter(None, map(llm.tokenizer_for, (None, *llm.adapters))):
        if resize := getattr(tokenizer.backend.model, "_resize_cache", None):  # WordPiece has none
            resize(0)


def pull(model: str, **arguments: Any) -> Stored:
    """Downloads and compiles it, and proves that it opens."""
    with LLM(model, **arguments) as llm:
        chosen = {name: arguments.get(name) for name in ("revision", "weights", "cache_dir")}
        if chosen["cache_dir"]:
            chosen["cache_dir"] = os.path.abspath(os.path.expanduser(chosen["cache_dir"]))
        return Stored(model, Library().save(model, llm.package.key, **chosen))


class Footprint:
    """An estimate of a model's memory: its weights, its tokenizer, and the KV that it has used."""

    def __init__(self, package: Package, arguments: Mapping[str, Any]) -> None:
        graph, files = package.info.main, [p for p in package.folder.rglob("*") if p.is_file()]
        self._fixed = file_bytes(files) + 4 * sum(map(prod, graph.states))
        self._fixed += _TOKENIZER_GROWTH * file_bytes([package.folder / "tokenizer.json"])
        kv = arguments.get("kv") or package.options.kv or package.defaults.get("kv", "float16")
        self._per_token = kv_bytes_per_token(graph, kv)
        context = arguments.get("ctx_len") or package.info.trained_context
        self._least_tokens = min(_USUAL_TOKENS, context)

    def bytes(self, llm: LLM | None = None) -> int:
        used = llm.stats().touched_pages * llm.limits.page_size if llm else 0
        return self._fixed + self._per_token * max(self._least_tokens, used)
