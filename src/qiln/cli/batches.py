"""What the commands share for a file of prompts: the flags, and printing the results."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import fields
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from qiln.cli.flags import given, llm_arguments, put_base_in_place
from qiln.cli.replies import utf8, write_utf8
from qiln.cli.streams import print_error
from qiln.engine.sampling.settings import SAMPLING_NAMES
from qiln.errors import OptionError, QilnError
from qiln.progress import notice, track

if TYPE_CHECKING:
    from qiln.batch.batch import Batch
    from qiln.batch.entry import Item
    from qiln.batch.records import Outcome
    from qiln.batch.running import Answer, Outcomes
    from qiln.batch.tables.results import ResultFields

# In an OpenAI batch, these flags fill in what a body leaves out. The others have no such field.
_GENERATING = (
    "max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop",
    "ignore_eos", "repetition_penalty", "presence_penalty", "frequency_penalty",
)  # fmt: skip
EMBEDDING_NAMES = ("prompt", "prompt_name", "truncate", "dimensions")
_NOT_FOR_OPENAI = (
    *(name for name in SAMPLING_NAMES if name not in _GENERATING),
    "system", "raw", "reasoning_effort", "template_kwargs", "prompt_template", "adapter_column",
    "image_column", "ray",
)  # fmt: skip
_FORMATS = ("text", "jsonl", "csv", "tsv", "xlsx", "parquet", "openai")


def add_input_flags(add: Callable[..., object]) -> None:
    add(
        "--prompts-file",
        metavar="FILE",
        help="one a line, JSON Lines, CSV, TSV, .xlsx, Parquet or an OpenAI batch; - is stdin",
    )
    add("--prompts-format", choices=_FORMATS, help="default: from the file's suffix")
    add(
        "--prompt-template",
        type=utf8,
        metavar="TEXT",
        help="made from a row's columns, as in 'Classify: {body}' (default: {prompt})",
    )
    add("--sheet", type=utf8, metavar="NAME", help="of a workbook (default: the first that suits)")
    add("--encoding", metavar="NAME", help="of the input (default: detected)")


def add_file_flags(add: Callable[..., object]) -> None:
    add_input_flags(add)
    add(
        "--adapter-column",
        type=utf8,
        metavar="NAME",
        help="the column that names each row's --adapter (default: adapter)",
    )
    add(
        "--output",
        metavar="FILE",
        help="write .jsonl, .csv, .tsv, .xlsx or .parquet here; saved results are kept",
    )
    add("--ray", metavar="ADDRESS", help="share the prompts file out over a Ray cluster")


@contextmanager
def open_batch(args: Namespace) -> "Iterator[Batch]":
    from qiln.batch.batch import Batch, BatchOptions

    options = BatchOptions(**given(args, *(field.name for field in fields(BatchOptions))))
    with ExitStack() as opened:
        yield Batch(options, llm_arguments(args), opened)


def answer_items(
    batch: "Batch", items: "Iterator[Item]", answer: "Answer", ray: str | None
) -> "Outcomes":
    """With a model here, or on the Ray cluster at that address."""
    from qiln.batch.running import no_outcomes

    if batch.is_answered:
        return no_outcomes(items)
    if not ray:
        return answer(batch.llm(), items, batch.save_early)
    from qiln.cluster.prompts import answer_on_ray

    # Waiting for a slow pipe would keep finished blocks from being saved.
    if batch.output and not batch.file.lines.rewinds:
        batch.file.lines.rewind()
    outcomes = answer_on_ray(ray, answer, items, batch.save_early, batch.llm_arguments)
    return batch.opened.enter_context(closing(outcomes))


class Printer:
    """Prints the results that go to no file, and counts them all."""

    def __init__(self, batch: "Batch", on_ray: bool = False) -> None:
        self._batch, self._stdout = batch, sys.stdout
        self.line = batch.as_json
        self.done = self.failed = 0
        self.seconds = 0.0
        if on_ray:  # Ray prints its own messages on stdout
            batch.opened.enter_context(redirect_stdout(sys.stderr))

    def results(
        self, outcomes: "Iterable[tuple[Item, Outcome]]", label: str
    ) -> "Iterator[Outcome]":
        """Saves or prints every outcome, and yields those that did not fail."""
        batch, began = self._batch, perf_counter()
        if batch.output or not self._stdout.isatty():  # a bar would garble the results
            outcomes = track(outcomes, label, batch.items_left)
        for item, outcome in batch.save(outcomes):
            if not batch.output:
                print(self.line(item, outcome).decode(), end="", file=self._stdout, flush=True)
            if isinstance(outcome, QilnError):
                self.failed += 1
                print_error(f"{batch.unit} {item.line}: {outcome}")
            else:
                self.done += 1
                yield outcome
        self.seconds = perf_counter() - began

    @property
    def status(self) -> int:
        return 2 if self.failed else 0


def label_file(
    args: Namespace,
    kind: "ResultFields",
    label: Callable[..., "Outcomes"],
    settings: dict[str, Any],
) -> int:
    """All that `classify` and `tag` do. `label` is an `Answer` once it has the settings."""
    from qiln.batch.labelling import remaining_rows

    if args.prompts_file is None:
        raise OptionError("give the texts with --prompts-file FILE, or - for standard input")
    write_utf8()
    put_base_in_place(args)
    with open_batch(args) as batch:
        if batch.file.format == "openai":
            raise OptionError("an OpenAI batch file holds whole requests; give it to `qiln run`")
        items = remaining_rows(batch, kind, settings)
        printer = Printer(batch, on_ray=bool(args.ray))
        outcomes = answer_items(batch, items, partial(label, settings=settings), args.ray)
        done = sum(1 for _ in printer.results(outcomes, "texts"))
        notice(f"{done} labelled, {printer.failed} failed, in {printer.seconds:.1f} s")
        return printer.status


def run_openai_batch(args: Namespace, batch: "Batch") -> int:
    from qiln.batch.openai_run import answer_openai_batch

    for name, value in given(args, *_NOT_FOR_OPENAI).items():
        if value is not False:
            flag = "choice" if name == "choices" else name.replace("_", "-")
            raise OptionError(
                f"--{flag} does not work with an OpenAI batch file, whose lines hold whole requests"
            )
    defaults = given(args, *_GENERATING, *EMBEDDING_NAMES)
    outcomes = answer_openai_batch(batch, defaults, getattr(args, "chat_format", None))
    printer = Printer(batch)
    done = sum(1 for _ in printer.results(outcomes, "requests"))
    notice(f"{done} answered, {printer.failed} failed, in {printer.seconds:.1f} s")
    return printer.status
