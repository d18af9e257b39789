"""A digest of the code that exports and packs, so that two builds never share a cache entry."""

import os
from collections.abc import Iterator
from pathlib import Path

from qiln.store.digests import bytes_digest, digest_of
from qiln.store.disk import read_or_empty, try_write

PACKAGE = Path(__file__).parent.parent
# These only use what was compiled. A folder that is added later counts until it is listed.
_LEFT_OUT = {"batch", "cli", "cluster", "engine", "llm", "measure", "serve", "training"}
_found: dict[Path, str] = {}  # a process keeps the code that it started with


def code_digest(digest_cache: Path) -> str:
    if PACKAGE not in _found:
        _found[PACKAGE] = _digest(PACKAGE, digest_cache)
    return _found[PACKAGE]


def _digest(package: Path, digest_cache: Path) -> str:
    """Reads the files only if their names, sizes or times have changed since it last did."""
    files = sorted(_files(os.fspath(package), ""))
    saved, stamp = digest_cache / f"code-{digest_of(os.fspath(package))}", digest_of(files)
    known, _, digest = read_or_empty(saved).partition("=")
    if known == stamp and len(digest) == 32:
        return digest
    digest = digest_of(
        [(name, bytes_digest([(package / name).read_bytes()])) for name, *_ in files]
    )
    try_write(saved, f"{stamp}={digest}")
    return digest


def _files(folder: str, prefix: str) -> Iterator[tuple[str, int, int, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__pycache__")) or prefix + entry.name in _LEFT_OUT:
                continue
            if entry.is_file():
                status = entry.stat()
                yield prefix + entry.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif entry.is_dir():
                yield from _files(entry.path, f"{prefix}{entry.name}/")
