"""Times a cold compile, then the start of `qiln run`, up to its first token and to its end.

python -m benchmarks.start [MODEL] [--against OTHER_CHECKOUT/.venv/bin/python]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

PROMPT = "Why is the sky blue?"


def cold_compile(qiln: list[str], model: str, env: dict[str, str]) -> tuple[float, int]:
    """Seconds, and the peak of the memory that is not a mapped file."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([*qiln, "compile", "-q", model], env=env, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            memory = job.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.005)
    if job.returncode:
        raise SystemExit(f"could not compile {model}")
    return time.perf_counter() - start, peak


def warm_start(command: list[str], env: dict[str, str]) -> tuple[float, float]:
    """Seconds to the first output, and to the end."""
    start = time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as job:
        assert job.stdout is not None
        if not job.stdout.read(1):
            raise SystemExit(f"no output from {command}")
        first = time.perf_counter() - start
        job.stdout.read()
    return first, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--against", metavar="PYTHON", help="that of another installed Qiln")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    pythons = {"": sys.executable} | ({"other: ": args.against} if args.against else {})
    commands = {"python, with numpy": [sys.executable, "-c", "import numpy; print(1, flush=True)"]}
    with tempfile.TemporaryDirectory() as scratch:
        # An installed package has its bytecode, and so must a checkout that is being timed.
        env = {**os.environ, "QILN_HOME": scratch, "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        for label, python in pythons.items():
            qiln = [python, "-m", "qiln"]
            subprocess.run([*qiln, "inspect", args.model], env=env, check=True, capture_output=True)
            seconds, peak = cold_compile(qiln, args.model, env)
            print(f"{label + 'compile':<24}{seconds:6.2f} s   peak {peak / 1e6:.0f} MB, unmapped")
            run = [*qiln, "run", "-q", args.model, PROMPT, "--max-tokens", "1"]
            commands |= {f"{label}qiln run --raw": [*run, "--raw"], f"{label}qiln run": run}
        rounds = [[warm_start(c, env) for c in commands.values()] for _ in range(args.rounds + 1)]
    medians = np.median(rounds[1:], axis=0)
    for name, (first, end) in zip(commands, medians, strict=True):
        print(f"{name:<24}{first:6.3f} s   {first / medians[0, 0]:.1f}x   ends at {end:.3f} s")


if __name__ == "__main__":
    main()
