"""Times the default settings against mxfp6 and against another release, in turn.

    python -m benchmarks.formats [--model ID] [--against PYTHON] [--weights q8] [--kv float16]

PYTHON has the other release. That runs with its own defaults, and `--weights` and `--kv` if given.
"""

import argparse
import json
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
        speed.decode_rate(llm, 1)
        print(f"{llm.options.weights}, {llm.options.kv} KV", flush=True)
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
    def __init__(self, python: str, **options: object) -> None:
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.formats", "--serve", json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.formats = self._process.stdout.readline().strip()
        if not self.formats:
            raise SystemExit(f"{python} could not load the model")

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
    add("--weights")
    add("--kv")
    add("--against", metavar="PYTHON", help="a Python that has another release")
    add("--no-mxfp6", action="store_true", help="leave that comparison out")
    add("--depth", type=int, default=4096, help="the long prompt's tokens; 0 leaves it out")
    add("--rounds", type=int, default=5)
    add("--deep-rounds", type=int, default=3, help="of the long prompt")
    add("--serve", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    works = [
        (["prefill 512"], (512, 0), args.rounds),
        (["decode"], (16, 1), 2 * args.rounds),
        (["8 sequences"], (16, 8), args.rounds),
        (["16 sequences"], (16, 16), args.rounds),
    ]
    if args.depth:
        titles = [f"prefill {args.depth}", f"decode at {args.depth}"]
        works.append((titles, (args.depth, 0), args.deep_rounds))
    options = {"model": args.model, "ctx_len": max(args.depth, 512) + 2 * NEW_TOKENS}
    options |= {"weights": args.weights, "kv": args.kv}
    sides = {"this": Side(sys.executable, **options)}
    if args.against:
        sides["the other release"] = Side(args.against, **options)
    if not args.no_mxfp6:
        sides["mxfp6"] = Side(sys.executable, **options | {"weights": "mxfp6"})
    ours, *others = order = list(sides.values())
    names = [f"{name} ({side.formats})" for name, side in sides.items()]
    print(f"| {args.model} | {' | '.join(names)} |\n{'| --- ' * (len(names) + 1)}|")
    for titles, work, rounds in works:
        found = {side: [] for side in order}
        for _ in range(rounds):
            for side in order:
                found[side].append(side.measure(*work))
            order = [*order[1:], order[0]]  # none is always first
        for column, title in enumerate(titles):
            rates = {side: [figures[column] for figures in each] for side, each in found.items()}
            cells = [compared(rates[ours], rates[side]) for side in others]
            print(f"| {title} | {statistics.median(rates[ours]):.1f} | {' | '.join(cells)} |")
    print(f"\nthis decodes at {ours.measure(0, 0)[0]:.0%} of the fastest read of memory")
    for side in order:
        side.close()


def compared(ours: list[float], theirs: list[float]) -> str:
    """Their rate, and ours against it: the median and the range of the rounds' ratios."""
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    rate, ratio = statistics.median(theirs), statistics.median(ratios)
    return f"{rate:.1f}; {ratio:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"


if __name__ == "__main__":
    main()
