"""Tries other people's regular expressions out in a child process, where they can be stopped.

`re` has no time limit, and holds the GIL while it backtracks: in a server, one bad pattern would
freeze every stream.
"""

import marshal
import signal
import subprocess
import sys
from collections.abc import Iterable

LIMIT_SECONDS = 2.0  # of processor time, so a busy machine changes nothing

_TRIAL = """
import marshal, re, signal, sys
seconds, patterns, texts = marshal.load(sys.stdin.buffer)
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
signal.setitimer(signal.ITIMER_PROF, seconds)
for pattern in map(re.compile, patterns):
    for text in texts:
        pattern.fullmatch(text)
"""


def too_slow(patterns: Iterable[str], texts: Iterable[str]) -> bool:
    """Whether matching each pattern to each text takes over the limit. False if it cannot tell."""
    job = marshal.dumps((LIMIT_SECONDS, list(patterns), list(texts)))
    command = [sys.executable or "", "-I", "-S", "-c", _TRIAL]
    try:
        trial = subprocess.run(command, input=job, capture_output=True, check=False)
    except OSError:  # an embedded Python may have no interpreter to start
        return False
    return trial.returncode == -signal.SIGPROF
