"""From `LLM`'s arguments to a tokenizer, and to an engine with its prefix cache and drafter."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qiln import _native
from qiln.checkpoint.hub import Hub
from qiln.engine.batcher import Batcher
from qiln.engine.memory.manager import MemoryManager
from qiln.engine.requests.intake import Intake, Sight
from qiln.engine.scheduling.prefill_cost import PrefillCost
from qiln.errors import OptionError, UnsuitedOption
from qiln.info import ModelInfo
from qiln.inputs import whole_number
from qiln.options import DEFAULT_IMAGE_PIXELS, Options
from qiln.runner import Limits, Runner
from qiln.store.artifacts import Package
from qiln.store.cache import cache_key
from qiln.store.digests import bytes_digest
from qiln.targets import get_target
from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer, wrap_tokenizer
from qiln.wording import suggestion

if TYPE_CHECKING:
    from qiln.engine.memory.prefix_folder import PrefixFolder
    from qiln.engine.span_rows import SpanRows

_DEFAULT_DRAFT_TOKENS = 15
_MAX_DRAFT_TOKENS = 64
_MIN_PREFIX_TOKENS = 8192
_DEFAULT_DISK_BYTES = 8 * 2**30
_OTHER_KEYWORDS = ("adapters", "tokenizer", "config_overrides", "chat_template")


@dataclass(frozen=True, eq=False, repr=False)
class EngineOptions:
    """The options that never change a result, and so have no part in the package."""

    prefix_cache: bool | None = None  # None: on, where the target can
    # "lookup", a draft model, or False. None: the model's head, if any. True: that, or else lookup.
    speculate: Any = None
    draft_tokens: int | None = None
    prefix_cache_dir: str | os.PathLike[str] | None = None
    prefix_cache_size: int | None = None  # the most bytes in that folder

    def __post_init__(self) -> None:
        if not isinstance(self.prefix_cache, bool | None):
            raise OptionError(f"prefix_cache must be True or False, not {self.prefix_cache!r}")
        self._check_folder()
        if self.speculate == "off":
            object.__setattr__(self, "speculate", False)
        if isinstance(self.speculate, int | float) and not isinstance(self.speculate, bool):
            raise OptionError('speculate is "lookup" or a draft model; the number is draft_tokens')
        if self.draft_tokens is None:
            return
        count = whole_number("draft_tokens", self.draft_tokens, OptionError, 1, _MAX_DRAFT_TOKENS)
        object.__setattr__(self, "draft_tokens", count)

    def _check_folder(self) -> None:
        folder, size = self.prefix_cache_dir, self.prefix_cache_size
        if folder is None:
            if size is not None:
                raise OptionError("prefix_cache_size needs prefix_cache_dir; kv_memory bounds RAM")
            return
        if not isinstance(folder, str | os.PathLike) or not str(folder) or "\0" in str(folder):
            raise OptionError(f"prefix_cache_dir must name a folder, not {folder!r}")
        if self.prefix_cache is False:
            raise OptionError("prefix_cache_dir needs the prefix cache; do not turn that off")
        if size is not None:
            whole_number("prefix_cache_size", size, OptionError, 1)

    @classmethod
    def refuse_misspelt(cls, keywords: Iterable[str]) -> None:
        known = [field.name for kind in (Options, cls, Hub) for field in fields(kind)]
        for name in keywords:
            if name not in known:
                hint = suggestion(name, [*known, *_OTHER_KEYWORDS])
                raise OptionError(f"unknown option {name!r}{hint}")


def model_intake(
    info: ModelInfo, tokenizer: Tokenizer | None, limits: Limits, options: Options
) -> Intake:
    sight = Sight(info.pictures, options.max_image_pixels or DEFAULT_IMAGE_PIXELS, info.no_pictures)
    return Intake(
        tokenizer, limits.ctx_len, limits.vocab_size, info.stop_ids, sight, info.token_rules
    )


def model_tokenizer(folder: Path, given: Any, template: Any) -> Tokenizer | None:
    tokenizer = load_tokenizer(folder) if given is None else wrap_tokenizer(given)
    if template is None:
        return tokenizer
    if tokenizer is None:
        raise OptionError("chat_template needs a tokenizer, and this model has none")
    return tokenizer.with_template(template)


def build_batcher(
    runner: Runner,
    package: Package,
    options: Options,
    tokenizer: Tokenizer | None,
    engine: EngineOptions,
    hub: Hub,
    opened: ExitStack,
) -> Batcher:
    """Whatever must be closed before the runner goes onto `opened`."""
    limits = runner.limits
    for name, asked, able in (
        ("prefix_cache", engine.prefix_cache, limits.shares_pages),
        ("prefix_cache_dir", engine.prefix_cache_dir, limits.shares_pages),
        ("speculate", engine.speculate not in (None, False), limits.ragged),
    ):
        if asked and (limits.whole_inputs or (name == "speculate" and not package.info.generates)):
            raise UnsuitedOption(f"{name} is for models that generate text; leave it out", name)
        if asked and not able:
            raise OptionError(
                f"the {options.target} target has fixed shapes, so it cannot honour {name}; "
                "leave it out, or use the cpu target"
            )
    has_head = package.info.has_draft_head and limits.state_width > 0
    speculate = (None if has_head else "lookup") if engine.speculate is True else engine.speculate
    guesses = has_head if speculate is None else speculate is not False
    if engine.draft_tokens and not guesses:
        advice = 'draft_tokens needs a draft head, speculate="lookup", or a draft model'
        raise UnsuitedOption(advice, "draft_tokens")
    caches = limits.shares_pages and engine.prefix_cache is not False
    disk = _prefix_folder(package, options, engine, limits)
    spans = _span_rows(package, options, caches, disk, opened)
    if not limits.ragged:
        repeatable = not package.info.main.states or limits.state_slots > 0
        return Batcher(runner, spans=spans, repeatable=repeatable)
    # Unless the caller has granted memory, a long job must not grow to the whole budget.
    kept = max(_MIN_PREFIX_TOKENS, 2 * (options.ctx_len or 0))
    if options.kv_memory:
        kept = limits.page_count * limits.page_size
    memory: MemoryManager
    if disk:
        from qiln.engine.memory.disk import DiskBackedManager

        memory = DiskBackedManager(limits, kept, *disk, runner)
        opened.callback(memory.close)
    else:
        memory = MemoryManager(limits, kept if caches else 0)
    speculator = None
    if guesses:
        from qiln.engine.speculation.speculator import Speculator
        from qiln.llm.drafting import Served, open_drafter

        served = Served(package, runner, options, tokenizer, memory.pages)
        drafter = open_drafter(speculate, served, hub, opened)
        speculator = Speculator(drafter, limits, engine.draft_tokens or _DEFAULT_DRAFT_TOKENS)
    return Batcher(
        runner,
        prefill_chunk=options.prefill_chunk,
        prefill_cost=PrefillCost.of(package.info),
        memory=memory,
        speculator=speculator,
        spans=spans,
    )


def _span_rows(
    package: Package,
    options: Options,
    caches: bool,
    disk: "tuple[PrefixFolder, str] | None",
    opened: ExitStack,
) -> "SpanRows | None":
    if len(package.info.graphs) == 1 + package.info.has_draft_head:
        return None
    from qiln.engine.source_runner import KEPT_BYTES, SourceRunner
    from qiln.engine.span_rows import SpanRows

    open_graph = partial(get_target(options.target).open, package, options)
    folder, identity = disk or (None, "")
    runner = SourceRunner(package.info.graph, open_graph, KEPT_BYTES * caches, folder, identity)
    opened.callback(runner.close)
    return SpanRows(runner, options.max_batch or 1)


def _prefix_folder(
    package: Package, options: Options, engine: EngineOptions, limits: Limits
) -> "tuple[PrefixFolder, str] | None":
    """With it comes a digest of all, besides a prompt and its adapter, that its files depend on."""
    if engine.prefix_cache_dir is None:
        return None
    from qiln.engine.memory.prefix_folder import PrefixFolder

    folder = PrefixFolder(engine.prefix_cache_dir, engine.prefix_cache_size or _DEFAULT_DISK_BYTES)
    # RoPE's frequencies can depend on ctx_len, and another build's kernels may round otherwise.
    kernels = bytes_digest([Path(_native.__file__).read_bytes()])
    return folder, cache_key([package.key, options.kv, limits.ctx_len, limits.page_size, kernels])
