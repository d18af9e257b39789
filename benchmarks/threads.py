"""Decoding with too many threads, beside a busy process, and sliced over two devices.

python -m benchmarks.threads
"""

import argparse
import os
import statistics
import subprocess
import sys
from contextlib import contextmanager

from qiln import LLM
from qiln.measure.speed import decode_rate
from qiln.targets.cpu import machine


@contextmanager
def busy_neighbour():
    neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        neighbour.kill()
        neighbour.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    first, second = machine.allowed_cpus()[:2]
    os.sched_setaffinity(0, {first, second})
    os.environ["QILN_DEVICES"] = f"{first};{second}"
    settings = {
        "1 thread": {"threads": 1},
        "8 threads": {"threads": 8},
        "2 devices of 1 core": {"devices": [0, 1]},
    }
    usual = LLM(args.model, threads=2, prefix_cache=False)
    others = {name: LLM(args.model, prefix_cache=False, **kw) for name, kw in settings.items()}
    ratios = {name: [] for name in [*others, "2 threads beside a busy process"]}
    for llm in (usual, *others.values()):
        decode_rate(llm, 2)
    for _ in range(args.rounds):
        for name, found in ratios.items():
            baseline = decode_rate(usual, 24)
            if name in others:
                found.append(decode_rate(others[name], 24) / baseline)
            else:
                with busy_neighbour():
                    found.append(decode_rate(usual, 24) / baseline)
    print("decode rate on two cores, against two threads:")
    for name, found in ratios.items():
        print(f"  {name}: {statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})")
    sizes = others["2 devices of 1 core"].runner.model.device_bytes()
    print("weights on each device:", ", ".join(f"{size / 1e6:.1f} MB" for size in sizes))


if __name__ == "__main__":
    main()
