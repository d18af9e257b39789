"""Times a weight format against mxfp6, in turn, and prints the ratios.

    python -m benchmarks.formats [--weights q6] [--kv q8 --depth 4096] [--against SRC]

SRC is the folder that holds another build's `qiln`, such as an earlier release.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

NEW_TOKENS = 32


def serve(options: dict) -> None:
    """Each side is a process of its own, so that it can be another build."""
    from qiln import LLM, Sampling
    from qiln.measure import speed

    wanted = Sampling(max_tokens=NEW_TOKENS + 1, ignore_eos=True)
    with LLM(prefix_cache=False, **options) as llm:
        print(speed.decode_rate(llm, 1), flush=True)
        for prompt, sequences in map(json.loads, sys.stdin):
            if not prompt:
                figures = [speed.bandwidth(llm, llm.runner, 16, 3)[1]]
            elif sequences:
                figures = [speed.decode_rate(llm, NEW_TOKENS, sequences, prompt)]
            else:
                prompts = speed.random_prompts(llm.info.vocab_size, 1, prompt)
                (result,) = llm.generate(prompts, wanted)
                figures = [prompt / result.timings.first_token, result.timings.decode_rate]
            print(json.dumps(figures), flush=True)


class Side:
    def __init__(self, source: str | None, **options: object) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.formats", "--serve", json.dumps(options)],
            env=os.environ | ({"PYTHONPATH": source} if source else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        float(self._process.stdout.readline())

    def measure(self, prompt: int, sequences: int) -> list[float]:
        time.sleep(0.1)  # the other side's threads stop spinning
        print(json.dumps([prompt, sequences]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--weights", default="q6")
    add("--kv", default="float16")
    add("--depth", type=int, help="time a prompt this long, and decoding after it")
    add("--against", metavar="SRC", help="the other build (default: this one)")
    add("--rounds", type=int, default=5)
    add("--serve", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    depth = args.depth or 512
    works = {(f"prefill {depth}", f"decode at {depth}"): (depth, 0)}
    if not args.depth:
        works |= {("16 sequences",): (16, 16), ("decode",): (16, 1)}
    common = {"model": args.model, "ctx_len": depth + 2 * NEW_TOKENS}
    ours = Side(None, weights=args.weights, kv=args.kv, **common)
    theirs = Side(args.against, weights="mxfp6", **common)
    print(
        f"| {args.model} | {args.weights}, {args.kv} KV | mxfp6 | ratio | range |\n{'| --- ' * 5}|"
    )
    for titles, work in works.items():
        found = {ours: [], theirs: []}
        for turn in range(args.rounds):
            for side in (theirs, ours) if turn % 2 else (ours, theirs):  # neither is always first
                found[side].append(side.measure(*work))
        for column, title in enumerate(titles):
            new, old = ([figures[column] for figures in found[side]] for side in (ours, theirs))
            ratios = sorted(a / b for a, b in zip(new, old, strict=True))
            cells = "{:.1f} | {:.1f} | {:.2f}".format(*map(statistics.median, (new, old, ratios)))
            print(f"| {title} | {cells} | {ratios[0]:.2f} to {ratios[-1]:.2f} |", flush=True)
    print(f"\n{args.weights} decodes at {ours.measure(0, 0)[0]:.0%} of the fastest read of memory")
    ours.close()
    theirs.close()


if __name__ == "__main__":
    main()
