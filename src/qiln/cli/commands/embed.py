"""`qiln embed`: a vector for each text of a file."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, redirect_stdout
from functools import partial
from time import perf_counter
from typing import Any

from qiln.cli.batch_flags import add_file_flags
from qiln.cli.flags import add_model_flags, given, llm_arguments, open_llm
from qiln.cli.replies import utf8, write_utf8
from qiln.errors import OptionError
from qiln.progress import notice


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("input and output").add_argument
    add_file_flags(add)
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
    from qiln.batch.tables.results import EMBEDDED
    from qiln.cli.batch_files import Batch

    if args.prompts_file is None:
        raise OptionError("give the texts with --prompts-file FILE, or - for standard input")
    write_utf8()
    with ExitStack() as opened:
        batch, settings = Batch(args, opened), _settings(args)
        if batch.file.format == "openai":
            from qiln.cli.openai_batch import run_openai_batch

            return run_openai_batch(args, batch, opened)
        entries = batch.read(EMBEDDED, sampling=NO_SAMPLING, raw=True)
        items = batch.remaining(entries, partial(_key, args))
        if args.ray:
            from qiln.cluster.embedding import embed_on_ray

            opened.enter_context(redirect_stdout(sys.stderr))  # Ray prints its news on stdout
            outcomes = embed_on_ray(args.ray, settings, items, **llm_arguments(args))
        else:
            outcomes = embed_in_order(opened.enter_context(open_llm(args)), settings, items)
        began = perf_counter()
        done = sum(1 for _ in batch.deliver(outcomes, "texts"))
        seconds = perf_counter() - began
        notice(
            f"{done} embedded, {batch.failed} failed, in {seconds:.1f} s "
            f"({done / seconds:.0f} texts/s)"
        )
        return 2 if batch.failed else 0


def _settings(args: Namespace) -> dict[str, Any]:
    return given(args, "prompt", "prompt_name", "truncate", "dimensions")


def _key(args: Namespace) -> str:
    from qiln.cli.settings import settings_key
    from qiln.store.digests import digest_of

    # --truncate changes no text that fits, so a file's refused lines can be tried again with it.
    # Where a text is cut does depend on the context.
    settings = {**_settings(args), "truncate": args.truncate and args.ctx_len}
    return digest_of(["embed", settings_key(args), settings])
