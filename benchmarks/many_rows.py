"""The memory and time that a file of prompts costs besides its model, for which a stub stands in.

    python benchmarks/many_rows.py --rows 1000000 --format jsonl

It runs the rows, and then runs them again shuffled, with a tenth taken out and a hundredth new.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from subprocess import run

from qiln import Sampling
from qiln.batch.batch import Batch, BatchOptions
from qiln.batch.tables.results import GENERATED

_SHUFFLE = 7_919  # a prime, whose multiples go through every row

MODEL = Path(__file__).parents[1] / "tests/fixtures/format-2/cpu-exact"  # only for its key


@dataclass
class Reply:
    text: str


def save(path, numbers):
    with open(path, "w") as file:
        is_table = path.endswith(".csv")
        file.write("id,prompt\n" * is_table)
        for number in numbers:
            prompt = f"Ticket {number}: " + "my order is late " * 6
            line = (
                f"{number},{prompt}" if is_table else json.dumps({"id": number, "prompt": prompt})
            )
            print(line, file=file)


def answer(source, output, temperature):
    with ExitStack() as opened:
        batch = Batch(BatchOptions(source, output=output), {"model": MODEL}, opened)
        rows = batch.read(GENERATED, sampling=Sampling(temperature=temperature), raw=True)
        items = batch.remaining(rows)
        ran = sum(1 for _ in batch.save((item, Reply(item.prompt[:40])) for item in items))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"{ran} rows ran; peak {megabytes:.0f} MB; {time.process_time():.1f} s of CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["jsonl", "csv"], default="jsonl")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--answer", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.answer:
        return answer(*args.answer, args.temperature)
    count = args.rows + args.rows // 100
    moved = (n for n in (at * _SHUFFLE % count for at in range(count)) if n % 10 or n >= args.rows)
    with tempfile.TemporaryDirectory() as folder:
        files = [os.path.join(folder, f"{name}.{args.format}") for name in ("in", "out")]
        for numbers in (range(args.rows), moved):
            save(files[0], numbers)
            run([sys.executable, *sys.argv, "--answer", *files], check=True)


if __name__ == "__main__":
    main()
