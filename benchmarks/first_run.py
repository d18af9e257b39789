"""A first `qiln run` in an empty cache: its time, its memory, and what it leaves on disk.

python -m benchmarks.first_run [MODEL] [--against OTHER_CHECKOUT/.venv/bin/python]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

COLUMNS = "seconds", "peak MB", "unmapped MB", "cache MB", "package MB"


def megabytes(folder: Path) -> float:
    """Hard links count once."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values()) / 1e6


def first_run(python: str, model: str, bytecode: str) -> tuple[float, ...]:
    command = [python, "-m", "qiln", "run", "-q", model, "Hi", "--raw", "--max-tokens", "1"]
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "QILN_HOME": home, "PYTHONPYCACHEPREFIX": bytecode}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        start, peak, unmapped = time.perf_counter(), 0, 0
        with psutil.Popen(command, env=env, stdout=subprocess.DEVNULL) as job:
            while job.poll() is None:
                memory = job.memory_info()
                peak = max(peak, memory.rss)
                unmapped = max(unmapped, memory.rss - getattr(memory, "shared", 0))
                time.sleep(0.005)
        seconds = time.perf_counter() - start
        if job.returncode:
            raise SystemExit(f"{python} could not run {model}")
        sizes = megabytes(Path(home)), megabytes(Path(home, "packages"))
        return seconds, peak / 1e6, unmapped / 1e6, *sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--against", metavar="PYTHON", help="that of another installed Qiln")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    pythons = {"this": sys.executable} | ({"other": args.against} if args.against else {})
    # Downloads the model. The median leaves out the round that compiles the bytecode.
    inspect = [sys.executable, "-m", "qiln", "inspect", args.model]
    subprocess.run(inspect, check=True, stdout=subprocess.DEVNULL)
    with tempfile.TemporaryDirectory() as bytecode:
        rounds = [
            {name: first_run(python, args.model, bytecode) for name, python in pythons.items()}
            for _ in range(args.rounds)
        ]
    print(f"{'':<6}", *(f"{column:>12}" for column in COLUMNS))
    for name in pythons:
        columns = zip(*(each[name] for each in rounds), strict=True)
        print(f"{name:<6}", *(f"{statistics.median(column):12.1f}" for column in columns))


if __name__ == "__main__":
    main()
