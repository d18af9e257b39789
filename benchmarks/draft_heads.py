"""Qwen3.5-0.8B's shape on random weights, with its draft head and without, in turn.

python -m benchmarks.draft_heads --folder PLACE [--threads 2] [--cpu-time]

A random head guesses nothing right. So it does all its work, and each guess is then replaced: by
the reply's true token with the given chance, and otherwise by a wrong one.
"""

import argparse
import random
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import qiln
from benchmarks.families import SHAPES, write_checkpoint
from qiln import LLM, Sampling
from qiln.engine import batcher
from qiln.engine.speculation.head import HeadDrafter
from qiln.engine.speculation.shortlist import Shortlist

SHAPE = "qwen3.5-0.8b"
# The chance of a right guess, and whether the shortlist suits the text.
CASES = {"70%": (0.7, True), "0%": (0.0, True), "90%": (0.9, True), "70%-whole": (0.7, False)}


def guessing(text, acceptance):
    pick, rng = HeadDrafter._pick, random.Random(0)

    def replaced(drafter, request, logits, tokens, position):
        pick(drafter, request, logits, tokens, position)
        return text[position + 1] ^ (rng.random() >= acceptance)

    return patch.object(HeadDrafter, "_pick", replaced)


def timed(llm, prompt, sampling, clock):
    """The tokens, the seconds to the first, and the seconds for the others."""
    began, first, tokens = clock(), None, []
    for piece in llm.stream(prompt, sampling):
        first = first or clock()
        tokens += piece.token_ids
    return tokens, first - began, clock() - first


def compare(package, case, args):
    acceptance, shortlisted = CASES[case]
    clock = time.process_time if args.cpu_time else time.perf_counter
    options = {"threads": args.threads, "prefix_cache": False}
    with (
        LLM(package, speculate=False, **options) as plain,
        LLM(package, draft_tokens=args.draft_tokens, **options) as drafting,
        patch.object(Shortlist, "pays", lambda *_: shortlisted),
        patch.object(batcher, "perf_counter", clock),
    ):
        rng, vocab = random.Random(0), plain.info.vocab_size
        prompt = [int(vocab ** rng.random()) - 1 for _ in range(args.prompt)]  # by Zipf's law
        sampling = Sampling(max_tokens=args.tokens, ignore_eos=True)
        reply, _, _ = timed(plain, prompt, sampling, clock)
        rounds = []
        with guessing(prompt + reply, acceptance):
            for index in range(args.rounds):
                order = (plain, drafting) if index % 2 else (drafting, plain)
                runs = {llm: timed(llm, prompt, sampling, clock) for llm in order}
                assert runs[plain][0] == runs[drafting][0]
                ratios = (runs[plain][part] / runs[drafting][part] for part in (1, 2))
                rounds.append((*ratios, (args.tokens - 1) / runs[plain][2]))
        stats = drafting.stats()
    prefill, decode, rate = map(median, zip(*rounds, strict=True))
    each = " ".join(f"{ratio:.2f}" for _, ratio, _ in rounds)
    print(
        f"{case:<10} decode {decode:.2f}x of {rate:.1f} tokens/s ({each}); prefill {prefill:.2f}x; "
        f"{stats.accepted_tokens} of {stats.drafted_tokens} guesses kept, in {stats.steps} steps",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="kept for the next run")
    parser.add_argument("--layers", type=int, default=SHAPES[SHAPE]["num_hidden_layers"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--draft-tokens", type=int)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    checkpoint, package = (args.folder / f"{part}-{args.layers}" for part in ("model", "package"))
    if not (checkpoint / "config.json").exists():
        write_checkpoint(checkpoint, SHAPE, args.layers, draft_head=True)
    if not (package / "weights.bin").exists():
        qiln.compile(checkpoint, package, weights="q6")
    for case in args.cases:
        compare(package, case, args)


if __name__ == "__main__":
    main()
