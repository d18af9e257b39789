"""`qiln run --prompts-file`: many prompts, in order, in constant memory."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, redirect_stdout
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

from qiln.adapters.reader import fetch_adapter
from qiln.batch.entry import BadLine
from qiln.batch.records import Item, Outcome
from qiln.batch.running import answer_in_order
from qiln.batch.tables.results import GENERATED
from qiln.chat.conversation import can_chat
from qiln.checkpoint.hub import Hub, open_repository
from qiln.checkpoint.layout import tokenizer_files
from qiln.checkpoint.source import is_gguf
from qiln.cli.batch_files import Batch
from qiln.cli.flags import HUB_NAMES, given, llm_arguments, open_llm
from qiln.cli.replies import chat_options, sampling_from
from qiln.cli.settings import follow_output, open_output, settings_key
from qiln.errors import QilnError, RequestError
from qiln.pipeline import recipe_for, stage_of
from qiln.progress import notice
from qiln.tokenizer.adapted import has_own_template
from qiln.tokenizer.tokenizer import load_tokenizer


def run_file(args: Namespace) -> int:
    plain = sampling_from(args)
    with ExitStack() as opened:
        batch = Batch(args, opened)
        if batch.file.format == "openai":
            from qiln.cli.openai_batch import run_openai_batch

            return run_openai_batch(args, batch, opened)
        # The digests cover the sampling, so the model's own must be known before they are checked.
        llm = opened.enter_context(open_llm(args)) if args.recommended_sampling else None
        sampling, chat = sampling_from(args, llm), chat_options(args)
        entries = batch.read(GENERATED, sampling=sampling, raw=args.raw, chat=chat, greedy=plain)
        items = batch.remaining(entries, partial(settings_key, args), partial(open_output, args))
        if batch.output:
            follow_output(args, batch.output)
        if not args.json:
            batch.printed = _answer_line
        if args.ray:
            opened.enter_context(redirect_stdout(sys.stderr))  # Ray prints its news on stdout
            outcomes = _on_ray(args, items)
        else:
            llm = llm or opened.enter_context(open_llm(args))
            outcomes = answer_in_order(llm, args.system, items, batch.hold)
        began = perf_counter()
        tokens = sum(len(result.token_ids) for result in batch.deliver(outcomes, "prompts"))
        seconds = perf_counter() - began
        notice(
            f"{batch.done} answered, {batch.failed} failed; {tokens} tokens in {seconds:.1f} s "
            f"({tokens / seconds:.0f} tokens/s)"
        )
        return 2 if batch.failed else 0


def _answer_line(item: Item, outcome: Outcome) -> bytes:
    """Without the reasoning. Calls are shown as the model wrote them."""
    if isinstance(outcome, QilnError):
        return b"\n"
    is_whole = outcome.tool_calls or outcome.reasoning is None
    return f"{outcome.text if is_whole else outcome.content or ''}\n".encode()


def _on_ray(args: Namespace, items: Iterable[Item]) -> Iterator[tuple[Item, Outcome]]:
    from qiln.cluster.batch import generate_in_order

    read: deque[tuple[Item, QilnError | None]] = deque()
    has_template = cache(partial(_has_chat_template, args))

    has_template(None)  # a model that cannot be found is no fault of one line's

    def requests() -> Iterator[tuple[Any, ...]]:
        for item in items:
            try:
                if isinstance(item, BadLine):
                    raise RequestError(item.problem)
                prompt = item.as_prompt(args.system, not item.raw and has_template(item.adapter))
            except QilnError as error:
                read.append((item, error))
            else:
                read.append((item, None))
                yield prompt, item.sampling, item.adapter

    def bad_lines() -> Iterator[tuple[Item, Outcome]]:
        while read and read[0][1] is not None:
            yield read.popleft()

    for outcome in generate_in_order(args.ray, requests(), **llm_arguments(args)):
        yield from bad_lines()
        yield read.popleft()[0], outcome
    yield from bad_lines()


def _has_chat_template(args: Namespace, adapter: str | None) -> bool:
    """Fetches only the tokenizer: this machine may have no room for the model."""
    if args.chat_template is not None:
        return True
    if source := dict(args.adapter or ()).get(adapter):
        folder = fetch_adapter(
            source, hub=Hub(args.token, None, args.cache_dir, args.offline)
        ).folder
        if folder and has_own_template(folder):
            return True
    path = Path(args.model).expanduser()
    model = path.parent if path.suffix == ".onnx" else args.model
    repository = open_repository(model, Hub(**given(args, *HUB_NAMES)))
    if is_gguf(repository) and not stage_of(model):  # its tokenizer is inside the weights' file
        return can_chat(recipe_for(args.model, hub=repository.hub).checkpoint.tokenizer)
    repository.fetch(tokenizer_files(repository.files))
    return can_chat(load_tokenizer(repository.folder))
