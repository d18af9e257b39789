"""From `LLM`'s argument `speculate` to what makes the guesses."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from qiln.checkpoint.hub import Hub
from qiln.engine.memory.pages import Pages
from qiln.engine.speculation.speculator import Drafter
from qiln.errors import CheckpointError, OptionError
from qiln.info import DRAFT
from qiln.options import Options
from qiln.runner import Runner
from qiln.store.artifacts import Package
from qiln.targets import get_target
from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer

_DRAFT_OVERHEAD = 1.15  # a small model's step costs more than its share of the parameters


@dataclass(eq=False, repr=False)
class Served:
    """The model that the guesses are for."""

    package: Package
    runner: Runner
    options: Options
    tokenizer: Tokenizer | None
    pages: Pages


def open_drafter(speculate: Any, served: Served, hub: Hub, opened: ExitStack) -> Drafter:
    """Without `speculate`, the model's own head."""
    if speculate == "lookup":
        from qiln.engine.speculation.lookup import LookupDrafter

        return LookupDrafter()
    if speculate is None:
        return _open_head(served.package, served, opened)
    package, options = _prepare(speculate, served, hub)
    if package.info.main.name == DRAFT:
        return _open_head(package, served, opened)
    from qiln.engine.speculation.draft import ModelDrafter

    runner, main = get_target(options.target).open(package, options), served.package.info
    opened.callback(runner.close)
    cost = _DRAFT_OVERHEAD * package.info.parameters / main.parameters
    return ModelDrafter(runner, cost, main.vocab_size)


def _open_head(package: Package, served: Served, opened: ExitStack) -> Drafter:
    from qiln.engine.speculation.head import HeadDrafter
    from qiln.targets.cpu.run.draft_head import CpuDraftHead
    from qiln.targets.cpu.run.runner import CpuRunner

    info = served.package.info
    if not (isinstance(served.runner, CpuRunner) and served.runner.limits.state_width):
        raise OptionError(
            f"the package of {info.name} is too old to serve a draft head; compile it again"
        )
    head = CpuDraftHead(served.runner, package)
    opened.callback(head.close)
    banned = {*(info.token_rules.suppress_tokens if info.token_rules else ())}
    banned |= {info.pictures.placeholder} if info.pictures else set()
    return HeadDrafter(head, served.pages, sorted(banned))


def _prepare(model: Any, served: Served, hub: Hub) -> tuple[Package, Options]:
    from qiln.pipeline import prepare

    main = served.options
    shared = Options.parse(max_batch=main.max_batch, threads=main.threads, devices=main.devices)
    try:
        package, options = prepare(model, shared, hub=hub)
    except CheckpointError as error:
        raise CheckpointError(f'speculate is "lookup" or a draft model: {error}') from error
    if options.target != main.target:
        raise OptionError(f"the draft model must be compiled for the {main.target} target")
    if package.info.source:
        raise OptionError(
            f'{package.info.name} has an encoder, so it cannot draft; use speculate="lookup"'
        )
    tokenizer = load_tokenizer(package.folder)
    if served.tokenizer and tokenizer and not _same_vocabulary(served.tokenizer, tokenizer):
        raise OptionError(
            f"the draft model {package.info.name} has another vocabulary than "
            f'{served.package.info.name}; choose one of the same family, or speculate="lookup".'
        )
    return package, options


def _same_vocabulary(one: Tokenizer, other: Tokenizer) -> bool:
    """Relatives often differ in their special tokens, which costs only a few guesses."""
    ours, theirs = one.backend.get_vocab(), other.backend.get_vocab()
    return len(ours.items() & theirs.items()) > 0.9 * min(len(ours), len(theirs))
