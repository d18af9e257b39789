"""`qiln check`: what each weight format costs in accuracy."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from qiln.cli.flags import add_checkpoint_flags, open_llm
from qiln.cli.table import print_table
from qiln.errors import OptionError
from qiln.options import CHOICES, ROTATED
from qiln.progress import notice, track
from qiln.wording import size_text

WINDOW = 768


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, or the path of a checkpoint folder or an export")
    add("--text", type=Path, metavar="FILE", help="your own text (default: built-in English prose)")
    add("--tokens", type=int, default=WINDOW, metavar="N", help=f"how many to score ({WINDOW})")
    add(
        "--weights",
        dest="formats",
        action="append",
        choices=CHOICES["weights"],
        help="a format to measure; repeat it for more (default: all)",
    )
    add("--calibration", metavar="FILE", help="q8 to q4: text to calibrate on (default: built in)")
    add("--kv", choices=CHOICES["kv"], default="float16", help="the KV format beside it (float16)")
    add("--threads", type=int, metavar="N", help="default: the physical cores that are allowed")
    add("--json", action="store_true", help="print one object for each format")
    add_checkpoint_flags(parser, None)
    parser.epilog = (
        "The reference is exact weights with float32 KV. "
        "Example: qiln check HuggingFaceTB/SmolLM2-360M-Instruct --text notes.txt"
    )


def run(args: Namespace) -> int:
    from qiln.checkpoint.files import read_text
    from qiln.measure.quality import Fidelity, builtin_text
    from qiln.targets.cpu.program import WEIGHTS_FILE

    if args.tokens < 2:
        raise OptionError(f"--tokens must be at least 2, not {args.tokens}")
    if args.calibration and not set(args.formats or ROTATED) & set(ROTATED):
        raise OptionError(f"--calibration is for {', '.join(ROTATED)}; measure one of those")
    text = read_text(args.text) if args.text else builtin_text()
    plain = {"prefix_cache": False, "max_batch": 1}
    with ExitStack() as opened:
        exact = opened.enter_context(
            open_llm(args, weights="exact", kv="float32", calibration=None, **plain)
        )
        if exact.tokenizer is None:
            raise OptionError(f"{args.model} has no tokenizer, so it cannot be checked on a text")
        tokens = exact.tokenizer.encode(text)[: args.tokens]
        if len(tokens) < 2:
            raise OptionError(f"{args.text} holds {len(tokens)} tokens; at least 2 are needed")
        usual = (n for n in CHOICES["weights"] if n != "checkpoint" or exact.info.packed_bits)
        scores, models = {name: Fidelity() for name in args.formats or usual}, {}
        for name in scores:
            own = {} if name in ROTATED else {"calibration": None}
            models[name] = opened.enter_context(open_llm(args, weights=name, **plain, **own))
        window = min(WINDOW, exact.ctx_len)
        notice(f"scoring {len(tokens)} tokens, {window} at a time, with {args.kv} KV")
        for first in track(range(0, len(tokens), window), "scoring"):
            ids = tokens[first : first + window]
            reference = exact.logits(ids)
            for name, llm in models.items():
                scores[name].add(ids, reference, llm.logits(ids))
        sizes = {n: (m.package.folder / WEIGHTS_FILE).stat().st_size for n, m in models.items()}

    rows = [("weights", "size", "KL", "top-1", "perplexity")]
    for name, score in scores.items():
        figures = {"kl": score.kl, "top1": score.top1, "perplexity": score.perplexity}
        if args.json:
            print(json.dumps({"weights": name, "kv": args.kv, "bytes": sizes[name], **figures}))
        cells = (f"{score.kl:.4f}", f"{score.top1:.1%}", f"{score.perplexity:.2f}")
        rows.append((name, size_text(sizes[name]), *cells))
    if not args.json:
        print_table(rows)
    return 0
