"""`qiln embed`: a vector for each text of a file."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, TextIO

from qiln.cli.flags import add_model_flags, given, llm_arguments, open_llm
from qiln.cli.replies import chosen_adapter, utf8, write_utf8
from qiln.cli.streams import print_error
from qiln.errors import OptionError, QilnError
from qiln.progress import notice, track

if TYPE_CHECKING:
    from qiln.batch.output import OutputFile
    from qiln.batch.records import Item, Outcome

_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".npy", ".npz")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("input and output").add_argument
    add("--prompts-file", metavar="FILE", help="a text a line, or JSON Lines; - is stdin")
    add("--prompts-format", choices=("text", "jsonl"), help="default: told from the file")
    add("--encoding", metavar="NAME", help="of the input (default: UTF-8, or UTF-16 if it is)")
    add("--output", metavar="FILE", help="write JSON Lines here, carrying on where a run stopped")
    add("--ray", metavar="ADDRESS", help="share the file out over a Ray cluster")
    add = parser.add_argument_group("the vectors").add_argument
    add("--use-adapter", metavar="NAME", help="which --adapter embeds (default: the only one)")
    add("--prompt", type=utf8, metavar="TEXT", help="put this before each text")
    add("--prompt-name", metavar="NAME", help="put one of the model's prompts before each text")
    add("--truncate", action="store_true", default=None, help="cut texts that are too long")
    add("--dimensions", type=int, metavar="N", help="keep each vector's first N values")
    add_model_flags(parser)
    parser.epilog = "example: qiln embed intfloat/e5-small-v2 --prompts-file texts.txt"


def run(args: Namespace) -> int:
    from qiln.batch.embedding import NO_SAMPLING, embed_in_order
    from qiln.batch.prompts import PromptsFile, open_lines
    from qiln.cli.run_batch import count_left

    path, settings = args.prompts_file, _settings(args)
    if path is None:
        raise OptionError("give the texts with --prompts-file FILE, or - for standard input")
    if args.output and Path(args.output).suffix.lower() in _OTHER_FORMATS:
        raise OptionError(f"--output is JSON Lines, so {args.output} would mislead; use .jsonl")
    write_utf8()
    texts = PromptsFile(open_lines(path, args.encoding), path, args.prompts_format)
    adapter = args.use_adapter if texts.format == "jsonl" else chosen_adapter(args)
    items: Iterator[Item] = texts.entries(NO_SAMPLING, adapter, raw=True)
    with ExitStack() as opened:
        output, stdout = None, sys.stdout
        if args.output:
            output = opened.enter_context(closing(_open_output(args)))
            items = output.remaining(items)
            if output.kept:
                notice(f"carrying on after the {output.kept} results in {args.output}")
        if args.ray:
            from qiln.cluster.embedding import embed_on_ray

            opened.enter_context(redirect_stdout(sys.stderr))  # Ray prints its news on stdout
            outcomes = embed_on_ray(args.ray, settings, items, **llm_arguments(args))
        else:
            outcomes = embed_in_order(opened.enter_context(open_llm(args)), settings, items)
        if output or not stdout.isatty():  # a bar would garble the results
            outcomes = track(outcomes, "texts", count_left(args, output.kept if output else 0))
        return _write_all(outcomes, output, stdout)


def _settings(args: Namespace) -> dict[str, Any]:
    return given(args, "prompt", "prompt_name", "truncate", "dimensions")


def _open_output(args: Namespace) -> "OutputFile":
    from qiln.batch.output import OutputFile
    from qiln.cli.settings import settings_key
    from qiln.store.digests import digest_of

    # --truncate changes no text that fits, so a file's refused lines can be tried again with it.
    # Where a text is cut does depend on the context.
    settings = {**_settings(args), "truncate": args.truncate and args.ctx_len}
    return OutputFile(args.output, digest_of(["embed", settings_key(args), settings]))


def _write_all(
    outcomes: "Iterable[tuple[Item, Outcome]]", output: "OutputFile | None", stdout: TextIO
) -> int:
    from qiln.batch.records import json_line, record

    began, done, failed = perf_counter(), 0, 0
    for item, outcome in outcomes:
        if isinstance(outcome, QilnError):
            failed += 1
            print_error(f"line {item.line}: {outcome}")
        else:
            done += 1
        if output:
            output.write(item, outcome)
        else:
            print(json_line(record(item, outcome)).decode(), end="", file=stdout, flush=True)
    seconds = perf_counter() - began
    notice(f"{done} embedded, {failed} failed, in {seconds:.1f} s ({done / seconds:.0f} texts/s)")
    return 2 if failed else 0
