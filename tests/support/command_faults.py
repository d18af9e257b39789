"""Stops a command at each of its writes in turn, checks what is left, and runs it again.

    python -m tests.support.command_faults kill|full RESULT WORDS...

The working folder holds all that the command changes, and RESULT is a pattern for the files that
it makes there. It runs in a process of its own, so that it can fork. Prints the number of writes.
"""

import io
import itertools
import math
import shutil
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from qiln.cli import main as qiln
from qiln.errors import StorageError
from tests.support.faults import REFUSED, SURVIVED, UNTOUCHED, interrupted

_FULL = ("No space left", "File too large")


def main(fault, pattern, *words):
    root = Path.cwd()
    start = shutil.copytree(root, root.with_name("start"), symlinks=True)

    def work():
        with redirect_stderr(io.StringIO()) as said, redirect_stdout(io.StringIO()):
            status = qiln([*words, "--quiet"])
        if status and any(reason in said.getvalue() for reason in _FULL):
            raise StorageError("free some space")
        assert not status, said.getvalue()

    def results():
        return {path: path.read_bytes() for path in root.glob(pattern) if path.is_file()}

    def start_again():
        for path in root.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(start, root, symlinks=True, dirs_exist_ok=True)

    before = results()
    work()  # here, so that every child has its imports
    want = results()
    assert want and want != before
    allowed = {REFUSED, SURVIVED} if fault == "full" else {-signal.SIGKILL, -signal.SIGXFSZ}
    for point in itertools.count():
        start_again()
        status = interrupted(work, point, fault)
        if status == UNTOUCHED:
            return point
        assert status in allowed, f"write {point} ended with status {status}"
        left = results()
        assert status != SURVIVED or left == want, f"write {point} failed in silence"
        is_whole = left.items() <= want.items() or left.items() <= before.items()
        assert is_whole, f"write {point} left half a result"
        assert interrupted(work, math.inf, fault) == UNTOUCHED, f"no recovery from write {point}"
        assert results() == want, f"another result after write {point}"


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
