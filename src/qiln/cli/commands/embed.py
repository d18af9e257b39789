"""`qiln embed`: a vector for each text or picture of a file."""

from argparse import ArgumentParser, Namespace
from functools import partial

from qiln.cli.batches import (
    EMBEDDING_NAMES,
    Printer,
    add_file_flags,
    answer_items,
    open_batch,
    run_openai_batch,
)
from qiln.cli.flags import add_model_flags, given, put_base_in_place
from qiln.cli.replies import utf8, write_utf8
from qiln.errors import OptionError
from qiln.progress import notice


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("input and output").add_argument
    add_file_flags(add)
    add(
        "--image-column",
        metavar="NAME",
        help="embed the picture in this column: its path from the table's folder",
    )
    add = parser.add_argument_group("the vectors").add_argument
    add("--use-adapter", metavar="NAME", help="which --adapter embeds (default: the only one)")
    add("--prompt", type=utf8, metavar="TEXT", help="put this before each text")
    add("--prompt-name", metavar="NAME", help="put one of the model's prompts before each text")
    add("--truncate", action="store_true", default=None, help="cut texts that are too long")
    add("--dimensions", type=int, metavar="N", help="keep each vector's first N values")
    add_model_flags(parser)
    parser.epilog = "example: qiln embed intfloat/e5-small-v2 --prompts-file texts.txt"


def run(args: Namespace) -> int:
    from qiln.batch.embedding import embed_in_order, embed_pictures_in_order, remaining_texts

    if args.prompts_file is None:
        raise OptionError("give the texts with --prompts-file FILE, or - for standard input")
    write_utf8()
    put_base_in_place(args)
    embed, unit, of_file = embed_in_order, "texts", args
    if args.image_column is not None:
        for name in given(args, "prompt_template", "prompt", "prompt_name", "truncate"):
            raise OptionError(f"--{name.replace('_', '-')} is for texts, not for --image-column")
        embed, unit = embed_pictures_in_order, "pictures"
        of_file = Namespace(**vars(args) | {"prompt_template": ""})  # no column of text is needed
    with open_batch(of_file) as batch:
        if batch.file.format == "openai":
            return run_openai_batch(args, batch)
        settings = given(args, *EMBEDDING_NAMES)
        items = remaining_texts(batch, settings)
        printer = Printer(batch, on_ray=bool(args.ray))
        outcomes = answer_items(batch, items, partial(embed, settings=settings), args.ray)
        done = sum(1 for _ in printer.results(outcomes, unit))
        notice(
            f"{done} embedded, {printer.failed} failed, in {printer.seconds:.1f} s "
            f"({done / printer.seconds:.0f} {unit}/s)"
        )
        return printer.status
