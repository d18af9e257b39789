"""`qiln train`: a classifier's head for an embedder, or a LoRA adapter for a decoder."""

import json
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

from qiln.cli.batches import add_input_flags
from qiln.cli.flags import HUB_NAMES, add_model_flags, given, llm_arguments
from qiln.cli.replies import add_template_flags, chat_options, utf8, write_utf8
from qiln.cli.table import print_table
from qiln.errors import OptionError
from qiln.inputs import whole_number
from qiln.progress import notice, warn

if TYPE_CHECKING:
    from qiln.training.examples import ExamplesFile
    from qiln.training.folder import TrainingFolder
    from qiln.training.scores import Scores

_FOR_HEADS = ("prompt", "prompt_name")
_FOR_ADAPTERS = (
    "reply_column", "epochs", "learning_rate", "batch_size", "rank", "target_modules", "system",
    "raw", "reasoning_effort", "template_kwargs", "chat_template",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the examples, and the result").add_argument
    add_input_flags(add)
    add("--label-column", type=utf8, metavar="NAME", help="the column with each row's label")
    add("--reply-column", type=utf8, metavar="NAME", help="decoder: that with each row's reply")
    add("--out", metavar="FOLDER", help="where the head or adapter goes")
    add("--seed", type=int, metavar="N", help="chooses the rows that are held out (default: 0)")
    add("--json", action="store_true", help="print the scores as one JSON object")
    add = parser.add_argument_group("a head, on an embedder").add_argument
    add("--prompt", type=utf8, metavar="TEXT", help="put this before each text, now and in use")
    add("--prompt-name", metavar="NAME", help="the same, with one of the model's prompts")
    add = parser.add_argument_group("a LoRA adapter, on a decoder").add_argument
    add("--epochs", type=float, metavar="N", help="passes over the examples (default: 3)")
    add("--learning-rate", type=float, metavar="X", help="at its peak (default: 0.0003)")
    add("--batch-size", type=int, metavar="N", help="examples in each step (default: 8)")
    add("--rank", type=int, metavar="N", help="default: 16")
    add(
        "--target-modules",
        type=lambda text: text.replace(",", " ").split(),
        metavar="A,B",
        help="as in q_proj,v_proj (default: every projection)",
    )
    add("--system", type=utf8, metavar="TEXT", help="a system message to put first")
    add("--raw", action="store_true", default=None, help="do not apply the chat template")
    add_template_flags(add)
    add_model_flags(parser)
    parser.set_defaults(chat_format=None)
    parser.epilog = (
        "example: qiln train sentence-transformers/all-MiniLM-L6-v2 --prompts-file known.xlsx "
        "--prompt-template '{Body}' --label-column Team --out teams"
    )


def run(args: Namespace) -> int:
    from qiln.training.examples import ExamplesFile
    from qiln.training.folder import training_folder

    if args.prompts_file is None or args.out is None:
        raise OptionError("give the examples with --prompts-file FILE, and --out FOLDER")
    if args.label_column is not None:
        _refuse(given(args, "reply_column"), "does not go with --label-column")
    elif args.reply_column is None:
        _refuse(given(args, "prompt_template", "raw"), "needs --label-column or --reply-column")
    _refuse(given(args, "adapter"), "does not work in training, which starts from MODEL itself")
    whole_number("seed", args.seed or 0, OptionError, 0, 2**32 - 1)
    write_utf8()
    source = ExamplesFile(**given(args, *(field.name for field in fields(ExamplesFile))))
    with training_folder(args.out) as folder:
        _train(args, source, folder)
    return 0


def _train(args: Namespace, source: "ExamplesFile", folder: "TrainingFolder") -> None:
    from qiln.checkpoint.hub import Hub
    from qiln.pipeline import recipe_for, stage_of
    from qiln.training.adapter import AdapterOptions, train_adapter
    from qiln.training.examples import read_answered, read_conversations
    from qiln.training.head import require_enough, train_head

    # The file comes first, so that a bad one costs no download.
    has_labels, column = args.label_column is not None, args.label_column or args.reply_column
    answered = [] if column is None else read_answered(source, column, has_labels)
    conversations = read_conversations(source) if column is None else []
    if has_labels:
        require_enough(answered)
    arguments, is_finished = llm_arguments(args), stage_of(args.model) is not None
    hub, overrides = Hub(**given(args, *HUB_NAMES)), arguments.get("config_overrides")
    recipe = None if is_finished else recipe_for(args.model, config_overrides=overrides, hub=hub)
    if recipe is None or not recipe.generates:
        if not has_labels:
            raise OptionError(
                f"{args.model} is not a decoder's checkpoint, so it takes a head; give "
                "--label-column, or a model that generates"
            )
        _refuse(given(args, *_FOR_ADAPTERS), f"is for decoders, and {args.model} gets a head")
        scores = train_head(answered, arguments, folder, **given(args, *_FOR_HEADS, "seed"))
        _show_scores(scores, args.json)
        return notice(f"saved; use it with: qiln classify {shlex.quote(args.out)} ...")
    own = [field.name for field in fields(AdapterOptions)]
    idle = arguments.keys() - {"model", *HUB_NAMES, *own}
    _refuse([*given(args, *_FOR_HEADS), *sorted(idle)], "has no part in training an adapter")
    options = AdapterOptions(**given(args, *own))
    examples = answered or conversations
    trained = train_adapter(examples, args.model, recipe, folder, options, chat_options(args))
    if args.json:
        print(json.dumps(asdict(trained)))
    else:
        print(
            f"Loss on {trained.held_out} held-out examples: {trained.loss_before:.3f} "
            f"before, {trained.loss_after:.3f} after {trained.steps} steps"
        )
    return notice(f"saved; use it with: qiln run {shlex.quote(args.out)} ...")


def _refuse(names: Iterable[str], reason: str) -> None:
    for name in names:
        flag = {"config_overrides": "config_override", "prefix_cache": "no_prefix_cache"}.get(name)
        raise OptionError(f"--{(flag or name).replace('_', '-')} {reason}; leave it out")


def _show_scores(scores: "Scores", as_json: bool) -> None:
    from qiln.training.scores import SURE

    if scores.accuracy <= scores.largest_label_accuracy:
        warn("the head does no better than guessing; check --prompt-template, or add examples")
    if as_json:
        return print(json.dumps(asdict(scores), ensure_ascii=False))
    by_label = [
        (_shown(each.label), str(each.rows), _percent(each.precision), _percent(each.recall))
        for each in scores.labels
    ]
    print_table([("label", "rows", "precision", "recall"), *by_label])
    if scores.confusions:
        print()
        confused = [(_shown(x.label), _shown(x.taken_for), str(x.rows)) for x in scores.confusions]
        print_table([("label", "taken for", "rows"), *confused])
    print(
        f"\nAccuracy on {scores.held_out} held-out rows of {scores.rows}: {scores.accuracy:.1%}\n"
        f"Always guessing {scores.largest_label!r}: {scores.largest_label_accuracy:.1%}"
    )
    if scores.sure_accuracy is not None:
        sure = f"{scores.sure_share:.0%} of the rows, and {scores.sure_accuracy:.1%} of those"
        print(f"Confidence of {SURE} or more: {sure} are right")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _shown(label: str) -> str:
    return label if label.isprintable() else repr(label)
