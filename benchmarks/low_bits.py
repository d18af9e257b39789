"""GGUF's low-bit types: the package's size against the file's, and decode against ik_llama.cpp.

python -m benchmarks.low_bits FOLDER --ik-llama-cpp SOURCE [--types IQ2_XS ...]

FOLDER keeps benchmarks.dense_gguf's files, and their packages. The peer runs with and without
repacking, and its faster median counts. It cannot read TQ1_0 and TQ2_0, so it is given its own
ternary types of those sizes. Run it on an otherwise idle machine.
"""

import argparse
import os
import shlex
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks import dense_gguf
from benchmarks.packed import folder_size, peer_rates
from benchmarks.peers.work import run
from qiln import LLM
from qiln.measure import speed
from qiln.targets.cpu.compile import packing

TYPES = "TQ1_0 TQ2_0 Q2_K Q3_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS"
PEERS_TYPES = {"TQ1_0": "IQ1_BN", "TQ2_0": "IQ2_BN"}
NEW_TOKENS = 48


def file_of(kind: str, args: argparse.Namespace) -> Path:
    file, partial = args.folder / f"{kind}-{args.layers}.gguf", args.folder / "partial.gguf"
    if file.exists():
        return file
    if kind in PEERS_TYPES.values():
        options = "--allow-requantize", "--pure", "--token-embedding-type", "q6_K"
        run(args.tools / "llama-quantize", *options, file_of("Q2_K", args), partial, kind)
    else:
        dense_gguf.main(str(partial), kind, args.layers)
    return partial.rename(file)


def pack_unmeasured(model, weights: str, options, folder: Path, tokenizer_folder: Path) -> dict:
    """Random weights' accuracy means nothing, and measuring it is most of compiling."""
    packing.compile_model(model, weights, folder)
    return {"formats": {"weights": weights}}


@patch.object(packing, "pack_model", pack_unmeasured)
def measure(kind: str, args: argparse.Namespace) -> str:
    file, peers_file = file_of(kind, args), file_of(PEERS_TYPES.get(kind, kind), args)
    size, bench = file.stat().st_size, shlex.quote(str(args.tools / "llama-bench"))
    with LLM(file, prefix_cache=False) as llm:
        row = f"| {kind} | {size / 1e6:.0f} | {folder_size(llm.package.folder) / size:.2f} |"
        if not args.rounds:
            return row

        def peer(repack: int) -> float:
            command = f"{bench} -rtr {repack}"
            return peer_rates(command, str(peers_file), llm.runner.threads, 1, NEW_TOKENS)[-1]

        speed.decode_rate(llm, 8)
        rounds = [
            (speed.decode_rate(llm, NEW_TOKENS, depth=1), peer(0), peer(1))
            for _ in range(args.rounds)
        ]
    ours, plain, repacked = np.median(rounds, axis=0)
    return f"{row} {ours:.0f} | {plain:.0f} | {repacked:.0f} | {ours / max(plain, repacked):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--ik-llama-cpp", type=Path, required=True, help="its source, with a build in build/")
    add("--types", nargs="+", default=TYPES.split())
    add("--layers", default="4")
    add("--rounds", type=int, default=3, help="0 only writes and compiles the files")
    args = parser.parse_args()
    args.tools = args.ik_llama_cpp / "build" / "bin"
    args.folder.mkdir(parents=True, exist_ok=True)
    os.environ["QILN_HOME"] = str(args.folder / "cache")  # no other run takes unmeasured packages
    print("| type | MB | package, against the file | decode | the peer's | repacked | ratio |")
    print("|---" * 7 + "|")
    for kind in args.types:
        print(measure(kind, args), flush=True)


if __name__ == "__main__":
    main()
