"""What the engine adds to a step, what the prefix cache saves, and whether long jobs stay flat."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from qiln import LLM, Sampling

SAMPLINGS = {
    "greedy": {},
    "temperature 1": {"temperature": 1},
    "top_k 50": {"temperature": 1, "top_k": 50},
    "top_p 0.95": {"temperature": 1, "top_p": 0.95},
    "min_p 0.05": {"temperature": 1, "min_p": 0.05},
    "top_p, penalties": {
        "temperature": 0.8,
        "top_p": 0.95,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.1,
    },
    "top_logprobs 5": {"top_logprobs": 5},
}


class TimedRunner:
    """Notes when each step begins and ends; the gaps are the engine's own time."""

    def __init__(self, runner):
        self.limits, self._runner, self.spans = runner.limits, runner, []

    def step(self, chunks):
        began = perf_counter()
        result = self._runner.step(chunks)
        self.spans.append((began, perf_counter()))
        return result


def step_shares(loaded, tokens):
    runner = TimedRunner(loaded.runner)
    print("Time between steps (scheduling, sampling, text), as a share of the step")
    with LLM.from_runner(loaded.package, runner, prefix_cache=False, own_runner=False) as llm:
        for batch in (1, 8):
            for name, settings in SAMPLINGS.items():
                runner.spans.clear()
                samplings = [
                    Sampling(max_tokens=tokens, ignore_eos=True, seed=seed, **settings)
                    for seed in range(batch)
                ]
                for stream in llm.submit_all(["Once upon a time"] * batch, samplings, stream=True):
                    stream.result()
                began, ended = zip(*runner.spans[1:], strict=True)
                step = median(end - start for start, end in zip(began, ended, strict=True))
                gap = median(start - end for start, end in zip(began[1:], ended, strict=False))
                print(
                    f"  batch {batch}, {name:<17}{gap * 1e6:6.0f} us of {step * 1e3:5.2f} ms"
                    f" = {gap / step:.1%}"
                )


def prefix_gain(llm, rounds):
    rng, cold, warm = random.Random(0), [], []
    for _ in range(rounds):
        prefix = rng.choices(range(100, 10_000), k=1024)
        for times in (cold, warm):
            question = rng.choices(range(100, 10_000), k=16)
            (result,) = llm.generate([prefix + question], Sampling(max_tokens=1))
            times.append(result.timings.first_token)
    gain = median(c / w for c, w in zip(cold, warm, strict=True))
    print(
        f"First token after a 1,024-token prefix and 16 new tokens: {median(cold) * 1e3:.0f} ms "
        f"cold, {median(warm) * 1e3:.0f} ms with {result.cached_tokens} cached = {gain:.1f}x"
    )


def long_jobs(counts):
    print("qiln run --prompts-file on a tiny model, 8 tokens a prompt")
    with tempfile.TemporaryDirectory() as scratch:
        model, prompts = Path(scratch, "model"), Path(scratch, "prompts.txt")
        # In a process of its own: a child's peak memory starts from its parent's.
        make = "import sys, tests.support.checkpoints as c; c.tiny_checkpoint(sys.argv[1])"
        subprocess.run([sys.executable, "-c", make, model], check=True)
        command = [sys.executable, "-m", "qiln", "run", model, "--prompts-file", prompts]
        command += ["--max-tokens=8", "--ignore-eos", "--json", "--quiet"]
        environment = {**os.environ, "QILN_HOME": str(Path(scratch, "cache"))}
        for count in (0, *counts):  # the first run compiles
            prompts.write_text("".join(f"{n} is the number that I chose.\n" for n in range(count)))
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
                arrivals = [perf_counter() for line in process.stdout if "text" in json.loads(line)]
                peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
            assert len(arrivals) == count
            if count:
                each = (arrivals[-1] - arrivals[0]) / (count - 1)
                print(f"  {count:>6} prompts: {each * 1e3:.3f} ms each, peak memory {peak:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("long-jobs", "steps", "prefix"))
    args = parser.parse_args()
    if args.only in (None, "long-jobs"):
        long_jobs((1_000, 10_000))
    if args.only != "long-jobs":
        with LLM(args.model, threads=args.threads) as llm:
            if args.only != "prefix":
                step_shares(llm, tokens=16 * args.rounds)
            if args.only != "steps":
                prefix_gain(llm, args.rounds)


if __name__ == "__main__":
    main()
