"""`qiln bench`: how fast a model runs here."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from qiln.cli.flags import add_model_flags, given, open_llm
from qiln.cli.table import print_table
from qiln.errors import OptionError
from qiln.measure import NEW_TOKENS, PROMPT_TOKENS, SEQUENCES


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("measuring").add_argument
    add("--prompt-tokens", type=int, metavar="N", help=f"to prefill (default: {PROMPT_TOKENS})")
    add("--max-tokens", type=int, metavar="N", help=f"to decode (default: {NEW_TOKENS})")
    add("--sequences", type=int, metavar="N", help=f"to decode together (default: {SEQUENCES})")
    add("--depth", type=int, metavar="N", help="decode the single sequence after this many tokens")
    add("--repeats", type=int, default=3, metavar="N", help="report the median of N runs (3)")
    add("--profile", action="store_true", help="cpu: also show the time that each op takes")
    add("--json", action="store_true", help="print the figures as one object")
    add_model_flags(parser)
    parser.epilog = "Example: qiln bench HuggingFaceTB/SmolLM2-360M-Instruct --profile"


def run(args: Namespace) -> int:
    from qiln.measure.report import speed_report

    sizes = given(args, "prompt_tokens", "max_tokens", "sequences", "depth", "repeats")
    for name, value in sizes.items():
        if value < 1:
            raise OptionError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
    if args.adapter or args.speculate not in (None, "off"):
        raise OptionError(
            "bench feeds random tokens to the base model: no --adapter or --speculate"
        )
    with open_llm(args, prefix_cache=False) as llm:
        report = speed_report(llm, profile=args.profile, **sizes)
    if args.json:
        print(json.dumps(report))
    else:
        _print(report)
    return 0


def _print(report: dict[str, Any]) -> None:
    rates = report["tokens_per_second"]
    setting = [report["model"], report["target"], report["weights"], f"{report['kv']} KV"]
    rows = [
        (f"prefill, {report['prompt_tokens']} tokens", f"{rates['prefill']:.1f}", "tokens/s"),
        ("time to first token", f"{report['first_token_seconds'] * 1000:.0f}", "ms"),
        ("decode, 1 sequence", f"{rates['decode']:.1f}", "tokens/s"),
    ]
    if report["sequences"] > 1:
        rows.append(
            (f"decode, {report['sequences']} sequences", f"{rates['batch']:.1f}", "tokens/s")
        )
    if "threads" in report:
        setting += [f"{report['threads']} threads", report["instruction_set"]]
        rows.append(
            ("fastest read of memory", f"{report['read_bytes_per_second'] / 1e9:.1f}", "GB/s")
        )
        rows.append(("share of that in decode", f"{report['decode_share_of_read'] * 100:.0f}", "%"))
    print(", ".join(setting))
    print_table([(name, f"{figure} {unit:<8}") for name, figure, unit in rows])
    for name, seconds in report.get("profile", {}).items():
        total = sum(seconds.values())
        print()
        lines = [(op, f"{s * 1000:.1f}", f"{s / total:.1%}") for op, s in seconds.items()]
        print_table([(name, "ms", "share"), *lines])
