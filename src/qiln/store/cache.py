"""Where the cache keeps things, and the locks that processes take turns by."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

from qiln.progress import notice
from qiln.store.code import code_digest
from qiln.store.digests import digest_of
from qiln.store.disk import writing_to
from qiln.version import VERSION

Kind = Literal["export", "part", "package"]
KINDS: tuple[Kind, ...] = ("export", "part", "package")
StrPath = str | os.PathLike[str]

FORMAT_VERSION = 3
KEY_DIGITS = 16


_chosen_root: ContextVar[StrPath | None] = ContextVar("qiln_cache", default=None)


@contextmanager
def using_cache(root: StrPath | None) -> Iterator[None]:
    """Puts the cache at `root` for this thread's calls, whatever QILN_HOME says."""
    token = _chosen_root.set(root or _chosen_root.get())
    try:
        yield
    finally:
        _chosen_root.reset(token)


def cache_key(content: object) -> str:
    """It also covers the release, and the code that exports and packs."""
    return digest_of([FORMAT_VERSION, VERSION, code_digest(Cache().digests), content])[:KEY_DIGITS]


class Cache:
    """The cache's root folder. Nothing is created in it until something is written."""

    def __init__(self) -> None:
        root = _chosen_root.get() or os.environ.get("QILN_HOME")
        if not root:
            from platformdirs import user_cache_dir

            root = user_cache_dir("qiln")
        self.root = Path(root).expanduser().absolute()
        self.digests = self.root / "notes"  # remembered file hashes
        self.staging = self.root / "staging"

    def shelf(self, kind: Kind) -> Path:
        return self.root / f"{kind}s"

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """Yields whether the lock was taken. The system frees it when its holder dies.

        A recipe's key names the one lock for its export, its parts and its packages.
        """
        from filelock import FileLock, Timeout

        lock = FileLock(self.root / "locks" / f"{name}.lock")
        with writing_to(self.root):
            (self.root / "locks").mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                if wait:
                    notice("waiting for another process that is working on the same files")
                    lock.acquire()
        try:
            yield lock.is_locked
        finally:
            lock.release()
