"""An engine in a process of its own, whose time and peak memory are measured for each file."""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path


class Worker:
    """`make(**arguments)` runs under that Python, and gives a function of a file's path."""

    def __init__(self, python: str, make: Callable, *, converts: bool = False, **arguments) -> None:
        command = [python, "-m", __name__, inspect.getfile(make), make.__name__]
        command.append(json.dumps(arguments, default=os.fspath))
        paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        if converts:  # that goes first, in another process, to keep it out of the peak
            subprocess.run(command, stdin=subprocess.DEVNULL, env=env, check=True)
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True
        )

    def __call__(self, path: Path) -> list:
        """The seconds, the function's result, and the peak so far in bytes."""
        print(path, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def run_program(*command: object) -> tuple[float, str, int]:
    """The seconds, the output and the peak of a peer that is a program."""
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:
        log = job.stdout.read().decode(errors="replace")
        usage = os.wait4(job.pid, 0)[2]
    return time.perf_counter() - began, log, usage.ru_maxrss * 1024


def _serve(file: str, make: str, arguments: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    benchmark = runpy.run_path(file)
    answer = benchmark[make](**json.loads(arguments))
    for line in sys.stdin:
        began = time.perf_counter()
        result = answer(line.strip())
        seconds, status = time.perf_counter() - began, Path("/proc/self/status").read_text()
        peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024
        print(json.dumps([seconds, result, peak]), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
