"""`qiln bench`: how fast a model runs here."""

import json
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from qiln.cli.flags import add_model_flags, open_llm
from qiln.cli.table import print_table
from qiln.errors import OptionError
from qiln.progress import track

if TYPE_CHECKING:
    from qiln.llm import LLM

PROMPT_TOKENS, NEW_TOKENS, SEQUENCES = 512, 64, 8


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
    for name in ("prompt_tokens", "max_tokens", "sequences", "depth", "repeats"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise OptionError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
    if args.adapter or args.speculate:
        raise OptionError(
            "bench feeds random tokens to the base model: no --adapter or --speculate"
        )
    with open_llm(args, prefix_cache=False) as llm:
        report = _measure(llm, args)
    if args.json:
        print(json.dumps(report))
    else:
        _print(report)
    return 0


def _measure(llm: "LLM", args: Namespace) -> dict[str, Any]:
    from qiln.measure import speed
    from qiln.targets.cpu.run.runner import CpuRunner

    runner, depth = llm.runner, args.depth or speed.SHORT_PROMPT
    prompt = args.prompt_tokens or min(PROMPT_TOKENS, llm.ctx_len - 1)
    new = args.max_tokens or max(1, min(NEW_TOKENS, llm.ctx_len - depth - 1))
    sequences = args.sequences or min(SEQUENCES, llm.limits.max_chunks)
    if (longest := max(prompt, depth + new) + 1) > llm.ctx_len:
        raise OptionError(f"this needs {longest} positions, but --ctx-len is {llm.ctx_len}")
    if sequences > llm.limits.max_chunks:
        raise OptionError(f"--sequences {sequences} needs --max-batch {sequences} or more")
    if args.profile and not isinstance(runner, CpuRunner):
        raise OptionError("--profile needs the cpu target")
    jobs: dict[str, Callable[[], float]] = {
        "prefill": lambda: prompt / speed.time_to_first_token(llm, prompt),
        "decode": lambda: speed.decode_rate(llm, new, depth=args.depth),
        "batch": lambda: speed.decode_rate(llm, new, sequences),
    }
    speed.decode_rate(llm, 1)  # brings the weights into memory
    rounds = [[job() for job in jobs.values()] for _ in track(range(args.repeats), "measuring")]
    rates = dict(zip(jobs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    report: dict[str, Any] = {
        "model": llm.info.name,
        **{name: getattr(llm.options, name) for name in ("target", "weights", "kv")},
        "prompt_tokens": prompt,
        "sequences": sequences,
        "tokens_per_second": rates,
        "first_token_seconds": prompt / rates["prefill"],
    }
    if isinstance(runner, CpuRunner):
        report["threads"], report["instruction_set"] = runner.threads, runner.instruction_set
        bandwidth = speed.bandwidth(llm, runner, min(new, 16))
        report["read_bytes_per_second"], report["decode_share_of_read"] = bandwidth
        for name, job in jobs.items() if args.profile else ():
            started = time.perf_counter()
            seconds = speed.profile(runner, job)
            seconds["outside the step"] = time.perf_counter() - started - sum(seconds.values())
            report.setdefault("profile", {})[name] = seconds
    return report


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
