"""Stops an export and compile at each of its writes in turn, and checks what is left.

    python -m tests.support.faults CHECKPOINT OTHER_CHECKPOINT SCRATCH cache|folder|direct kill|full

"direct" compiles into the cache with no export.
It runs in a process of its own, so that it can fork without threads. Prints the number of writes.
"""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import qiln
from qiln.errors import PackageError, StorageError
from qiln.progress import logger
from qiln.store.manifest import read_export, read_package
from tests.support.files import contents

UNTOUCHED, REFUSED, SURVIVED, CRASHED = range(4)
_NEEDS_SPACE = ("open", "os.mkdir", "os.link", "os.rename")


def arm(point, fault):
    """From the `point`th change to the file system on, the process dies or the disk is full."""
    changes = itertools.count()
    struck = []

    def hook(event, args):
        if event not in (*_NEEDS_SPACE, "os.remove", "os.rmdir"):
            return
        if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if event == "os.mkdir" and os.path.isdir(args[0]):
            return
        if (fault == "full" and event not in _NEEDS_SPACE) or next(changes) < point:
            return
        struck.append(event)
        if event == "open" and len(struck) == 1:
            # The kernel cuts the write short, then sends a fatal signal or returns an error.
            resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))
        elif fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
    sys.addaudithook(hook)
    return struck


def interrupted(work, point, fault):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = CRASHED
    try:
        struck = arm(point, fault)
        work()
        status = SURVIVED if struck else UNTOUCHED
    except StorageError as error:
        status = REFUSED if "free some space" in str(error) else CRASHED
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def main(checkpoint, other, scratch, where, fault):
    root, start = Path(scratch) / "root", Path(scratch) / "start"
    os.environ["QILN_HOME"] = str(root / "home")
    out = root / "out" if where == "folder" else None
    logger.setLevel("WARNING")

    def work(model=checkpoint):
        if where == "direct":
            return [qiln.compile(model)]
        onnx = qiln.export(model, out)
        return onnx.parent, qiln.compile(onnx, out and out / "package")

    root.mkdir()
    if out:  # the work replaces another model's files, beside one of the user's
        work(other)
        (out / "mine.txt").write_text("keep")
    shutil.copytree(root, start)
    want = [contents(folder) for folder in work()]
    allowed = {REFUSED, SURVIVED} if fault == "full" else {-signal.SIGKILL, -signal.SIGXFSZ}

    for point in itertools.count():
        shutil.rmtree(root)
        shutil.copytree(start, root)
        status = interrupted(work, point, fault)
        if status == UNTOUCHED:
            return point
        assert status in allowed, f"write {point} ended with status {status}"
        for name, read in (("qiln-export.json", read_export), ("qiln-package.json", read_package)):
            for manifest in root.rglob(name):
                try:
                    if "staging" not in str(manifest.relative_to(root)):
                        read(manifest.parent)
                except PackageError as error:
                    raise AssertionError(f"write {point} left half a result") from error
        assert [contents(folder) for folder in work()] == want, f"no recovery from write {point}"
        assert not any((root / "home" / "staging").glob("*")), f"litter after write {point}"


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
