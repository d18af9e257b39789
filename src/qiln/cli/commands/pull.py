"""`qiln pull`"""

from argparse import ArgumentParser, Namespace

from qiln.cli.flags import ANY_MODEL, HUB_NAMES, add_checkpoint_flags, given
from qiln.options import CHOICES
from qiln.progress import notice
from qiln.wording import size_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example: qiln pull HuggingFaceTB/SmolLM2-360M-Instruct"
    parser.add_argument("model", metavar="MODEL", help=ANY_MODEL)
    parser.add_argument(
        "--weights", choices=CHOICES["weights"], help="the format that `qiln serve` will use for it"
    )
    add_checkpoint_flags(parser, None)


def run(args: Namespace) -> int:
    from qiln.pipeline.library import file_bytes, stored_models
    from qiln.serve.models.loading import pull

    source = pull(args.model, **given(args, "weights", *HUB_NAMES)).record.source
    model = next(each for each in stored_models() if each.record.source == source)
    sizes = size_text(file_bytes(model.files)), size_text(model.compiled_bytes)
    notice("{} is ready: {} of files, and {} compiled".format(model.name, *sizes))
    print(model.name)
    return 0
