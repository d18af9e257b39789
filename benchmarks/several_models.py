"""Two models that decode at once, as in `qiln serve A B`, against one after the other.

python -m benchmarks.several_models [--model MODEL]
"""

import argparse
import time
from contextlib import nullcontext
from statistics import median

from qiln import LLM, Sampling
from qiln.serve.threads import Turns


def seconds(groups, sampling):
    """The models of a group run together."""
    start = time.perf_counter()
    for group in groups:
        for generation in [llm.submit([1000, 1001], sampling) for llm in group]:
            generation.result()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sampling = Sampling(max_tokens=args.new_tokens, ignore_eos=True)
    with LLM(args.model) as one, LLM(args.model) as two:
        ways = {
            "one after the other": ([[one], [two]], nullcontext()),
            "together, taking turns": ([[one, two]], Turns()),
            "together, with no turns": ([[one, two]], nullcontext()),
        }
        times = {name: [] for name in ways}
        for _ in range(1 + args.rounds):
            for name, (groups, turn) in ways.items():
                one.take_turns(turn)
                two.take_turns(turn)
                times[name].append(seconds(groups, sampling))
    base = median(times["one after the other"][1:])
    for name, own in times.items():
        taken = median(own[1:])
        print(f"{name:26}{2 * args.new_tokens / taken:8.1f} tokens/s{base / taken:7.2f}")


if __name__ == "__main__":
    main()
