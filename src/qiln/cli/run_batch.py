"""`qiln run --prompts-file`: many prompts, in order, in constant memory."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, redirect_stdout
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any, TextIO

from qiln.adapters.reader import fetch_adapter
from qiln.batch.entry import BadLine, Entry
from qiln.batch.output import OutputFile
from qiln.batch.prompts import PromptsFile, open_lines
from qiln.batch.records import Item, Outcome, json_line, record
from qiln.batch.running import answer_in_order
from qiln.chat.conversation import can_chat
from qiln.checkpoint.hub import Hub, open_repository
from qiln.checkpoint.layout import tokenizer_files
from qiln.cli.flags import HUB_NAMES, given, llm_arguments, open_llm
from qiln.cli.replies import chat_options, chosen_adapter, sampling_from
from qiln.cli.settings import follow_output, open_output
from qiln.cli.streams import print_error
from qiln.engine.results import Result
from qiln.errors import QilnError, RequestError
from qiln.pipeline import recipe_for
from qiln.progress import notice, track
from qiln.tokenizer.adapted import has_own_template
from qiln.tokenizer.tokenizer import load_tokenizer


def run_file(args: Namespace) -> int:
    path = args.prompts_file
    prompts = PromptsFile(open_lines(path, args.encoding), path, args.prompts_format)
    adapter = args.use_adapter if prompts.format == "jsonl" else chosen_adapter(args)
    plain = sampling_from(args)
    with ExitStack() as opened:
        # The digests cover the sampling, so the model's own must be known before they are checked.
        llm = opened.enter_context(open_llm(args)) if args.recommended_sampling else None
        items: Iterator[Item] = prompts.entries(
            sampling_from(args, llm), adapter, args.raw, chat_options(args), plain
        )
        output, stdout = None, sys.stdout
        if args.output:
            output = opened.enter_context(closing(open_output(args)))
            items = output.remaining(items)
            follow_output(args, output)
        if args.ray:
            opened.enter_context(redirect_stdout(sys.stderr))  # Ray prints its news on stdout
            outcomes = _on_ray(args, items)
        else:
            llm = llm or opened.enter_context(open_llm(args))
            outcomes = answer_in_order(llm, args.system, items, output.hold if output else None)
        if output or not stdout.isatty():  # a bar would garble the results
            outcomes = track(outcomes, "prompts", count_left(args, output.kept if output else 0))
        return _write_all(outcomes, output, stdout, args.json)


def _write_all(
    outcomes: Iterable[tuple[Item, Outcome]],
    output: OutputFile | None,
    stdout: TextIO,
    as_json: bool,
) -> int:
    began, done, failed, tokens = perf_counter(), 0, 0, 0
    for item, outcome in outcomes:
        if isinstance(outcome, QilnError):
            failed += 1
            print_error(f"line {item.line}: {outcome}")
        else:
            done += 1
            tokens += len(outcome.token_ids)
        if output:
            output.write(item, outcome)
        elif as_json:
            print(json_line(record(item, outcome)).decode(), end="", file=stdout, flush=True)
        else:
            print(
                "" if isinstance(outcome, QilnError) else _answer(outcome), file=stdout, flush=True
            )
    seconds = perf_counter() - began
    notice(
        f"{done} answered, {failed} failed; {tokens} tokens in {seconds:.1f} s "
        f"({tokens / seconds:.0f} tokens/s)"
    )
    return 2 if failed else 0


def _answer(result: Result) -> str:
    """Without the reasoning. Calls are shown as the model wrote them."""
    return result.text if result.tool_calls or result.reasoning is None else result.content or ""


def _on_ray(args: Namespace, items: Iterable[Item]) -> Iterator[tuple[Item, Outcome]]:
    from qiln.cluster.batch import generate_in_order

    read: deque[Item] = deque()
    has_template = cache(partial(_has_chat_template, args))

    has_template(None)  # a model that cannot be found is no fault of one line's

    def requests() -> Iterator[tuple[Any, ...]]:
        for item in items:
            try:
                if isinstance(item, Entry):
                    chats = not item.raw and has_template(item.adapter)
                    prompt = item.as_prompt(args.system, chats)
            except QilnError as error:
                item = BadLine(item.line, str(error), item.id)
            read.append(item)
            if isinstance(item, Entry):
                yield prompt, item.sampling, item.adapter

    def bad_lines() -> Iterator[tuple[Item, Outcome]]:
        while read and isinstance(bad := read[0], BadLine):
            yield read.popleft(), RequestError(bad.problem)

    for outcome in generate_in_order(args.ray, requests(), **llm_arguments(args)):
        yield from bad_lines()
        yield read.popleft(), outcome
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
    has_gguf = any(name.endswith(".gguf") for name in repository.files)
    if repository.selection or (has_gguf and not tokenizer_files(repository.files)):
        # Its tokenizer is inside the weights' file.
        return can_chat(recipe_for(args.model, hub=repository.hub).checkpoint.tokenizer)
    repository.fetch(tokenizer_files(repository.files))
    return can_chat(load_tokenizer(repository.folder))


def count_left(args: Namespace, kept: int) -> int | None:
    """How many prompts are left, for the bar; None if counting would consume them."""
    if not sys.stderr.isatty() or not Path(args.prompts_file).is_file():
        return None
    return sum(1 for _ in open_lines(args.prompts_file, args.encoding)) - kept
