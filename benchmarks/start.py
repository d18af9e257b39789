"""Times a cold compile, then the start of `qiln run` up to its first token.

python -m benchmarks.start [MODEL]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

QILN = [sys.executable, "-m", "qiln"]
PROMPT = "Why is the sky blue?"


def cold_compile(model: str, env: dict[str, str]) -> tuple[float, int]:
    """Seconds, and the peak of the memory that is not a mapped file."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([*QILN, "compile", "-q", model], env=env, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            memory = job.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.005)
    if job.returncode:
        raise SystemExit(f"could not compile {model}")
    return time.perf_counter() - start, peak


def first_output(command: list[str], env: dict[str, str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as job:
        assert job.stdout is not None
        if not job.stdout.read(1):
            raise SystemExit(f"no output from {command}")
        elapsed = time.perf_counter() - start
        job.stdout.read()
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    commands = {
        "python, with numpy": [sys.executable, "-c", "import numpy; print(1, flush=True)"],
        "qiln run --raw": [*QILN, "run", "-q", args.model, PROMPT, "--max-tokens", "1", "--raw"],
        "qiln run": [*QILN, "run", "-q", args.model, PROMPT, "--max-tokens", "1"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        # An installed package has its bytecode, and so must a checkout that is being timed.
        env = {**os.environ, "QILN_HOME": scratch, "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        subprocess.run([*QILN, "inspect", args.model], env=env, check=True, capture_output=True)
        seconds, peak = cold_compile(args.model, env)
        print(f"{'compile':<22}{seconds:6.2f} s   peak {peak / 1e6:.0f} MB, unmapped")
        rounds = [[first_output(c, env) for c in commands.values()] for _ in range(args.rounds + 1)]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    for name, median in zip(commands, medians, strict=True):
        print(f"{name:<22}{median:6.3f} s   {median / medians[0]:.1f}x")


if __name__ == "__main__":
    main()
