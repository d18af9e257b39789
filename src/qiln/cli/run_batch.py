"""`qiln run --prompts-file`: many prompts, in order, in constant memory."""

import sys
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from queue import Queue
from time import perf_counter
from typing import Any, TextIO

from qiln.checkpoint.hub import Hub, open_repository
from qiln.checkpoint.layout import tokenizer_files
from qiln.checkpoint.tokenizer import load_tokenizer
from qiln.cli.flags import HUB_NAMES, given, llm_arguments, open_llm
from qiln.cli.prompts_file import BadLine, Entry, PromptsFile, open_lines
from qiln.cli.replies import can_chat, chosen_adapter, sampling_from, templated
from qiln.cli.run_output import Item, Outcome, OutputFile, json_line, record
from qiln.cli.run_settings import settings_key
from qiln.engine.generation import Generation
from qiln.errors import EngineError, QilnError, RequestError
from qiln.llm.model import BATCHES_AHEAD, LLM
from qiln.progress import notice, track


def run_file(args: Namespace) -> int:
    path = args.prompts_file
    prompts = PromptsFile(open_lines(path, args.encoding), path, args.prompts_format)
    adapter = args.use_adapter if prompts.format == "jsonl" else chosen_adapter(args)
    items: Iterator[Item] = prompts.entries(sampling_from(args), adapter, args.raw)
    with ExitStack() as opened:
        output, stdout = None, sys.stdout
        if args.output:
            output = opened.enter_context(closing(OutputFile(args.output, settings_key(args))))
            items = output.remaining(items)
            if output.kept:
                notice(f"carrying on after the {output.kept} results in {args.output}")
        if args.ray:
            opened.enter_context(redirect_stdout(sys.stderr))  # Ray prints its news on stdout
            outcomes = _on_ray(args, items)
        else:
            outcomes = _in_process(opened.enter_context(open_llm(args)), args.system, items)
        if output or not stdout.isatty():  # a bar would garble the results
            outcomes = track(outcomes, "prompts", _count(args, output.kept if output else 0))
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
            print(f"qiln: error: line {item.line}: {outcome}", file=sys.stderr)
        else:
            done += 1
            tokens += len(outcome.token_ids)
        if output:
            output.write(item, outcome)
        elif as_json:
            print(json_line(record(item, outcome)).decode(), end="", file=stdout, flush=True)
        else:
            print("" if isinstance(outcome, QilnError) else outcome.text, file=stdout, flush=True)
    seconds = perf_counter() - began
    notice(
        f"{done} answered, {failed} failed; {tokens} tokens in {seconds:.1f} s "
        f"({tokens / seconds:.0f} tokens/s)"
    )
    return 2 if failed else 0


def _in_process(
    llm: LLM, system: str | None, items: Iterable[Item]
) -> Iterator[tuple[Item, Outcome]]:
    """A thread reads ahead, so a result is written even while a pipe has no next line yet."""
    started: Queue[tuple[Item, Generation | QilnError] | Exception | None]
    started = Queue(BATCHES_AHEAD * llm.limits.max_chunks)
    has_template = can_chat(llm.tokenizer)

    def start(item: Item) -> Generation | QilnError:
        if isinstance(item, BadLine):
            return RequestError(item.problem)
        try:
            prompt = templated(item.prompt, item.raw, system, has_template)
            return llm.submit(prompt, item.sampling, item.adapter)
        except QilnError as error:
            return error

    def read_ahead() -> None:
        try:
            for item in items:
                started.put((item, start(item)))
            started.put(None)
        except Exception as error:
            started.put(error)

    threading.Thread(target=read_ahead, name="qiln-prompts", daemon=True).start()
    while (next_up := started.get()) is not None:
        if isinstance(next_up, Exception):
            raise next_up
        yield next_up[0], _wait(next_up[1])


def _wait(started: Generation | QilnError) -> Outcome:
    try:
        if isinstance(started, QilnError):
            raise started
        return started.result()
    except EngineError:
        raise  # no fault of this line's
    except QilnError as error:
        return error


def _on_ray(args: Namespace, items: Iterable[Item]) -> Iterator[tuple[Item, Outcome]]:
    from qiln.cluster.batch import generate_in_order

    read: deque[Item] = deque()
    has_template = not args.raw and _has_chat_template(args)

    def requests() -> Iterator[tuple[Any, ...]]:
        for item in items:
            try:
                if isinstance(item, Entry):
                    prompt = templated(item.prompt, item.raw, args.system, has_template)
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


def _has_chat_template(args: Namespace) -> bool:
    """Fetches only the tokenizer: this machine may have no room for the model."""
    path = Path(args.model).expanduser()
    model = path.parent if path.is_file() else args.model
    repository = open_repository(model, Hub(**given(args, *HUB_NAMES)))
    repository.fetch(tokenizer_files(repository.files))
    return can_chat(load_tokenizer(repository.folder))


def _count(args: Namespace, kept: int) -> int | None:
    """How many prompts are left, for the bar; None if counting would consume them."""
    if not sys.stderr.isatty() or not Path(args.prompts_file).is_file():
        return None
    return sum(1 for _ in open_lines(args.prompts_file, args.encoding)) - kept
