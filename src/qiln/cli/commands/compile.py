"""`qiln compile`"""

from argparse import ArgumentParser, Namespace

from qiln.cli.flags import add_checkpoint_flags, add_option_flags, checkpoint_arguments, given
from qiln.options import OPTION_NAMES


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Prints the package's folder, which run, chat and serve take as MODEL. "
        "Example: qiln compile gpt2 --weights int8 --out gpt2-int8"
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, a checkpoint folder, or an export")
    add("-o", "--out", metavar="FOLDER", help="where to write it (default: the cache)")
    add_option_flags(parser, emit_only=True)
    add_checkpoint_flags(parser, "bake a PEFT LoRA adapter into the package")


def run(args: Namespace) -> int:
    from qiln.pipeline import compile

    print(compile(args.model, args.out, **given(args, *OPTION_NAMES), **checkpoint_arguments(args)))
    return 0
