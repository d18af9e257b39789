"""How the engine shares out steps and memory, and what the prefix cache on disk saves."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from statistics import median

import numpy as np

from qiln import LLM, Sampling
from qiln.runner import StepResult

ONE = Sampling(max_tokens=1)


def text(seed, length):
    return random.Random(seed).choices(range(10, 250), k=length)


class SkippingRunner:
    """Notes the memory that each step writes, and does the arithmetic only at chosen depths."""

    def __init__(self, runner, depths=()):
        self.limits, self._runner, self._depths = runner.limits, runner, list(depths)
        self.touched, self.timed = {}, []

    def step(self, chunks):
        (chunk,), size = chunks, self.limits.page_size
        end = chunk.start + len(chunk.tokens)
        written = slice(chunk.start // size, -(-end // size))
        for kind, slots in (
            ("page", chunk.pages[written]),
            ("window_page", chunk.window_pages[written]),
            ("state", chunk.states or ()),
        ):
            for slot in slots:
                memory = self._runner.memory(kind, slot)
                self.touched[kind, slot] = len(memory)
                if self._depths:  # memory that was never written would all be one cached page
                    memory[:] = self._runner.memory(kind, 0)
        if self._depths and end > self._depths[0]:
            seconds = [self._time(chunks) for _ in range(3)]
            self.timed.append((self._depths.pop(0), len(chunk.tokens), median(seconds)))
        logits = np.zeros((chunk.wanted, self.limits.vocab_size), np.float32)
        return StepResult({"logits": logits}, [None])

    def _time(self, chunks):
        began = time.perf_counter()
        self._runner.step(chunks)
        return time.perf_counter() - began


def read_skipping(loaded, length, depths=()):
    runner = SkippingRunner(loaded.runner, depths)
    with LLM.from_runner(loaded.package, runner, loaded.options, own_runner=False) as llm:
        llm.generate([text(0, length)], ONE)
    return runner


def depth(open_llm):
    """How long a step of a 20,000-token prompt lasts."""
    with open_llm(ctx_len=20_480) as llm:
        runner = read_skipping(llm, 20_000, (0, 300, 1000, 2000, 4000, 8000, 19_900))
    for position, tokens, seconds in runner.timed:
        print(f"  at {position:>6}: {tokens:>3} tokens in {seconds:.2f} s")


def passing(open_llm):
    """The first token of a 4-token prompt: alone, beside a long one, and beside 128 choices."""
    bias = dict.fromkeys(range(49_000), 0.1)
    choices = Sampling(max_tokens=1000, ignore_eos=True, temperature=1, seed=0, logit_bias=bias)
    with open_llm() as llm:
        for name, submit in {
            "alone": list,
            "beside 4,000 tokens": lambda: [llm.submit(text("long", 4000), ONE)],
            "beside 128 choices": lambda: llm.submit_all([text(1, 8)], choices, stream=True, n=128),
        }.items():
            others, timings = submit(), []
            for seed in range(7):
                time.sleep(random.Random(seed).uniform(0.2, 0.5))
                timings.append(llm.generate([text(seed, 4)], ONE)[0].timings)
            for other in others:
                other.cancel()
            first, queued = (
                [getattr(t, key) * 1e3 for t in timings] for key in ("first_token", "queued")
            )
            print(
                f"  {name}: median {median(first):.0f} ms, of which {median(queued):.0f} queued; "
                f"worst {max(first):.0f}"
            )


def batch(open_llm):
    """32 prompts of 8 to 800 tokens, with 24 tokens of reply each."""
    rng = random.Random(0)
    prompts = [text(seed, int(8 * 100 ** rng.random())) for seed in range(32)]
    with open_llm() as llm:
        llm.generate([[1]], ONE)
        began = time.perf_counter()
        llm.generate(prompts, Sampling(max_tokens=24, ignore_eos=True))
        print(f"  {time.perf_counter() - began:.2f} s, {llm.stats().steps} steps")


def turns(open_llm):
    """A 20-turn chat whose template leaves the thinking out of earlier replies."""
    rng, history, shown, extra = random.Random(0), text("system", 500), [], []
    with open_llm(ctx_len=4096) as llm:
        for turn in range(20):
            new = text(turn, rng.randint(10, 120))
            prompt = [*history, *new, 1, 2, 3]
            (result,) = llm.generate([prompt], Sampling(max_tokens=60, ignore_eos=True))
            extra.append(len(prompt) - result.cached_tokens - len(new) - 3 - len(shown))
            shown = result.token_ids[20:]
            history += new + shown
    print(f"  read besides the new text and the last reply: {min(extra[1:])} to {max(extra[1:])}")


def memory(open_llm):
    """The KV that a prompt of 32,768 tokens touches, against what its layers can see."""
    with open_llm(ctx_len=32_768, kv="float16") as llm:
        touched = read_skipping(llm, 32_767).touched
        sizes = [(kv.heads * kv.head_dim * 4, kv.window or 32_768) for kv in llm.info.main.kv]
    used = sum(size for (kind, _), size in touched.items() if kind != "state")
    needed = sum(size * min(window, 32_768) for size, window in sizes)
    whole = sum(size * 32_768 for size, _ in sizes)
    print(
        f"  {used / 2**20:.1f} MiB against {needed / 2**20:.1f} = {used / needed:.3f}; "
        f"without windows, {whole / 2**20:.0f}"
    )


_RESTART = """
import random, sys, qiln
model, folder, threads = sys.argv[1:]
prompt = random.Random(0).choices(range(10, 250), k=8016)
with qiln.LLM(model, ctx_len=8192, prefix_cache_dir=folder, threads=int(threads)) as llm:
    (result,) = llm.generate([prompt], qiln.Sampling(max_tokens=4, ignore_eos=True, logprobs=5))
print(result.timings.first_token, result.cached_tokens, repr(result.top_logprobs).replace(" ", ""))
"""


def restart(open_llm):
    """The first token after an 8,000-token prefix, in two processes, one after the other."""
    with open_llm() as llm, tempfile.TemporaryDirectory() as folder:
        threads = str(llm.options.threads)
        command = [sys.executable, "-c", _RESTART, llm.package.folder, folder, threads]
        cold, warm = (subprocess.check_output(command).split() for _ in range(2))
    print(
        f"  {float(cold[0]):.2f} s cold, {float(warm[0]):.2f} s with {int(warm[1])} from disk = "
        f"{float(cold[0]) / float(warm[0]):.0f}x; the same bits: {cold[2] == warm[2]}"
    )


def main():
    parts = {part.__name__: part for part in (depth, passing, batch, turns, memory, restart)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    for name in args.parts:
        print(parts[name].__doc__)
        parts[name](
            lambda **more: LLM(args.model, weights=args.weights, threads=args.threads, **more)
        )


if __name__ == "__main__":
    main()
