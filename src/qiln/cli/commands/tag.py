"""`qiln tag`: the entities in each text of a file."""

from argparse import ArgumentParser, Namespace

from qiln.cli.batches import add_file_flags, label_file
from qiln.cli.flags import add_model_flags, given
from qiln.llm.tag import AGGREGATIONS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("input and output").add_argument
    add_file_flags(add)
    add = parser.add_argument_group("the entities").add_argument
    add(
        "--aggregation",
        choices=AGGREGATIONS,
        help="how a word's pieces are joined (default: first, if the tokenizer marks pieces)",
    )
    add("--stride", type=int, metavar="N", help="the tokens that a long text's windows share")
    add("--use-adapter", metavar="NAME", help="which --adapter tags (default: the only one)")
    add_model_flags(parser)
    parser.epilog = "example: qiln tag dslim/bert-base-NER --prompts-file texts.txt"


def run(args: Namespace) -> int:
    from qiln.batch.labelling import TAGGED, tag_in_order

    return label_file(args, TAGGED, tag_in_order, given(args, "aggregation", "stride"))
