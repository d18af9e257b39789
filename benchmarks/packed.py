"""A GGUF file as Qiln keeps it: its sizes, the KL that it adds, and its speed beside peers.

python -m benchmarks.packed FILE [--kl [ORIGINAL]] [--peer "PATH/llama-bench FLAGS"]...

Peers read the same file. Engines take turns, and each figure is the median of the rounds.
benchmarks.dense_gguf and benchmarks.sparse_gguf write files of random weights.
"""

import argparse
import json
import shlex
import subprocess
from pathlib import Path

import numpy as np

from qiln import LLM, export
from qiln.measure import speed
from qiln.measure.quality import Fidelity, builtin_text

WINDOW = 512


def folder_size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def report_kl(llm: LLM, file: str, original: str | None, tokens: int) -> None:
    ids = llm.tokenizer.encode(builtin_text())[:tokens]

    def logits(model: LLM) -> np.ndarray:
        starts = range(0, len(ids), WINDOW)
        return np.concatenate([model.logits(ids[at : at + WINDOW]) for at in starts])

    def exact(model: str) -> np.ndarray:
        with LLM(model, weights="exact", kv="float32", max_batch=1) as reference:
            return logits(reference)

    def kl(reference: np.ndarray, other: np.ndarray) -> float:
        fidelity = Fidelity()
        fidelity.add([], reference, other)
        return fidelity.kl

    ours, files_own = logits(llm), exact(file)
    print(f"KL from the file's exact values, on {len(ids)} tokens: {kl(files_own, ours):.4f}")
    if original:
        truth = exact(original)
        print(
            f"KL from the original: the file {kl(truth, files_own):.4f}, ours {kl(truth, ours):.4f}"
        )


def peer_rates(command: str, file: str, threads: int, prompt: int, new: int) -> list[float]:
    """The short first prompt brings the weights into memory."""
    shape = ["-p", f"32,{prompt}", "-n", str(new), "-r", "1", "-t", str(threads), "-o", "json"]
    done = subprocess.run(
        [*shlex.split(command), "-m", file, *shape], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    tests = json.loads(done.stdout[done.stdout.index("[\n") :])
    return [test["avg_ts"] for test in tests[1:]]


def report_speed(llm: LLM, args: argparse.Namespace) -> None:
    speed.time_to_first_token(llm, 32)
    rounds: dict[str, list[list[float]]] = {name: [] for name in ("Qiln", *args.peer)}
    for _ in range(args.rounds):
        prefill = args.prompt / speed.time_to_first_token(llm, args.prompt)
        rounds["Qiln"].append([prefill, speed.decode_rate(llm, args.new, depth=1)])
        for peer in args.peer:
            rounds[peer].append(
                peer_rates(peer, args.file, llm.runner.threads, args.prompt, args.new)
            )
    medians = {name: np.median(rates, axis=0) for name, rates in rounds.items()}
    for name, (prefill, decode) in medians.items():
        each = ", ".join(f"{a:.0f} and {b:.1f}" for a, b in rounds[name])
        print(f"{name}: prefill {prefill:.1f}, decode {decode:.1f} tokens/s ({each})")
    if args.peer:
        ratios = medians["Qiln"] / np.max([medians[peer] for peer in args.peer], axis=0)
        print(f"against the fastest peer: prefill {ratios[0]:.2f}x, decode {ratios[1]:.2f}x")
    read, share = speed.bandwidth(llm, llm.runner, 8, turns=3)
    print(f"decode reaches {share:.0%} of a plain read's {read / 1e9:.1f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--kl", nargs="?", const="", metavar="ORIGINAL", help="a float checkpoint")
    parser.add_argument("--tokens", type=int, default=1024, help="that KL is measured on")
    parser.add_argument("--peer", action="append", default=[], metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=3, help="0 times nothing")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--new", type=int, default=32)
    args = parser.parse_args()
    size = Path(args.file).stat().st_size
    with LLM(args.file, prefix_cache=False) as llm:
        for kind, made in (("export", export(args.file)), ("package", llm.package.folder)):
            made_size = folder_size(made if made.is_dir() else made.parent)
            print(f"{kind}: {made_size / 1e6:.0f} MB, {made_size / size:.2f}x the file")
        if args.kl is not None:
            report_kl(llm, args.file, args.kl, args.tokens)
        if args.rounds:
            report_speed(llm, args)


if __name__ == "__main__":
    main()
