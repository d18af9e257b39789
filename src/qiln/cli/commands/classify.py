"""`qiln classify`: a label and its confidence for each text of a file."""

import csv
from argparse import ArgumentParser, Namespace

from qiln.cli.batches import add_file_flags, label_file
from qiln.cli.flags import add_model_flags, given
from qiln.cli.replies import utf8

_SETTINGS = (
    "labels", "hypothesis_template", "multi_label", "prompt", "prompt_name", "truncate", "scores",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("input and output").add_argument
    add_file_flags(add)
    add = parser.add_argument_group("the labels").add_argument
    add(
        "--labels",
        type=_labels,
        action="extend",
        metavar="A,B,C",
        help="choose among these, with an entailment model, an embedder or a chat model",
    )
    add(
        "--hypothesis-template",
        type=utf8,
        metavar="TEXT",
        help="a sentence around each of --labels, as in 'This is about {}.'",
    )
    add("--multi-label", action="store_true", default=None, help="score each of --labels alone")
    add("--scores", action="store_true", default=None, help="add every label's probability")
    add("--use-adapter", metavar="NAME", help="which --adapter classifies (default: the only one)")
    add("--prompt", type=utf8, metavar="TEXT", help="put this before each text")
    add("--prompt-name", metavar="NAME", help="put one of the model's prompts before each text")
    add("--truncate", action="store_true", default=None, help="cut texts that are too long")
    add_model_flags(parser)
    parser.epilog = "example: qiln classify teams --prompts-file new.csv --prompt-template '{Body}'"


def run(args: Namespace) -> int:
    from qiln.batch.labelling import CLASSIFIED, classify_in_order

    return label_file(args, CLASSIFIED, classify_in_order, given(args, *_SETTINGS))


def _labels(text: str) -> list[str]:
    """As a row of CSV, so that a label in quotes can hold a comma."""
    rows = csv.reader(utf8(text).splitlines() or [""], skipinitialspace=True)
    return [label.strip() for row in rows for label in row if label.strip()]
