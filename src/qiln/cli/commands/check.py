"""`qiln check`: what each weight format costs in accuracy."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from qiln.cli.flags import add_checkpoint_flags, llm_arguments
from qiln.cli.table import print_table
from qiln.errors import OptionError
from qiln.measure import SCORED_WINDOW
from qiln.options import CHOICES, ROTATED
from qiln.wording import size_text


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, or the path of a checkpoint folder or an export")
    add("--text", type=Path, metavar="FILE", help="your own text (default: built-in English prose)")
    add(
        "--tokens",
        type=int,
        default=SCORED_WINDOW,
        metavar="N",
        help=f"how many to score ({SCORED_WINDOW})",
    )
    add(
        "--weights",
        dest="formats",
        action="append",
        choices=CHOICES["weights"],
        help="a format to measure; repeat it for more (default: all)",
    )
    add("--calibration", metavar="FILE", help="q8 to q4: text to calibrate on (default: built in)")
    add("--kv", choices=CHOICES["kv"], help="the KV format beside it (default: as when it runs)")
    add("--threads", type=int, metavar="N", help="default: the physical cores that are allowed")
    add("--json", action="store_true", help="print one object for each format")
    add_checkpoint_flags(parser, None)
    parser.epilog = (
        "The reference is exact weights with float32 KV. "
        "Example: qiln check HuggingFaceTB/SmolLM2-360M-Instruct --text notes.txt"
    )


def run(args: Namespace) -> int:
    from qiln.checkpoint.files import read_text
    from qiln.measure.formats import score_formats
    from qiln.measure.quality import builtin_text

    if args.tokens < 2:
        raise OptionError(f"--tokens must be at least 2, not {args.tokens}")
    if args.calibration and not set(args.formats or ROTATED) & set(ROTATED):
        raise OptionError(f"--calibration is for {', '.join(ROTATED)}; measure one of those")
    text = read_text(args.text) if args.text else builtin_text()
    scores = score_formats(llm_arguments(args), args.formats, text, args.tokens)

    rows = [("weights", "kv", "size", "KL", "top-1", "perplexity")]
    for name, (score, size, kv) in scores.items():
        figures = {"kl": score.kl, "top1": score.top1, "perplexity": score.perplexity}
        if args.json:
            print(json.dumps({"weights": name, "kv": kv, "bytes": size, **figures}))
        cells = (f"{score.kl:.4f}", f"{score.top1:.1%}", f"{score.perplexity:.2f}")
        rows.append((name, str(kv), size_text(size), *cells))
    if not args.json:
        print_table(rows)
    return 0
