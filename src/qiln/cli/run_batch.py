"""`qiln run --prompts-file`: many prompts, in order, in constant memory."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from time import perf_counter
from typing import Any, TextIO

from qiln.adapters.reader import adapter_content_key
from qiln.batch.output import Item, Outcome, OutputFile, json_line, record
from qiln.batch.prompts import BadLine, Entry, PromptsFile, open_lines
from qiln.batch.running import answer_in_order
from qiln.chat.conversation import can_chat, templated
from qiln.checkpoint.hub import Hub, open_repository
from qiln.checkpoint.layout import tokenizer_files
from qiln.cli.flags import HUB_NAMES, checkpoint_arguments, given, llm_arguments, open_llm
from qiln.cli.replies import chosen_adapter, sampling_from
from qiln.errors import QilnError, RequestError
from qiln.pipeline import content_key
from qiln.progress import notice, track
from qiln.store.digests import digest_of
from qiln.tokenizer.tokenizer import load_tokenizer

# Without ctx_len, so that a prompt that was too long can be tried again in a larger context.
_DECIDES_RESULTS = ("target", "weights", "kv", "system")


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
            outcomes = answer_in_order(opened.enter_context(open_llm(args)), args.system, items)
        if output or not stdout.isatty():  # a bar would garble the results
            outcomes = track(outcomes, "prompts", _count(args, output.kept if output else 0))
        return _write_all(outcomes, output, stdout, args.json)


def settings_key(args: Namespace) -> str:
    """What else decides the results, by content. It downloads no model: that may run elsewhere."""
    sources = checkpoint_arguments(args)
    model = content_key(args.model, Hub(**given(args, *HUB_NAMES)))
    hub = Hub(args.token, None, args.cache_dir, args.offline)  # the revision is the model's
    adapters = {
        name: adapter_content_key(source, hub)
        for name, source in sources.get("adapters", {}).items()
    }
    overrides = sources.get("config_overrides")
    return digest_of([model, adapters, overrides, given(args, *_DECIDES_RESULTS)])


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
