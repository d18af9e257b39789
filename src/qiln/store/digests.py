"""Content hashes. A large file's is remembered for as long as the file has not been touched."""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from qiln.store.disk import read_or_empty, try_write

REMEMBERED_FROM = 8 * 2**20  # hashing a smaller file costs about a millisecond
_BLOCK = 2**20
_SECOND = 10**9
_CLOCK_TICK = _SECOND // 50


def digest_of(value: Any) -> str:
    """The hash of a JSON value, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())


def bytes_digest(blocks: Iterable[Any]) -> str:
    state = xxhash.xxh3_128()
    for block in blocks:
        state.update(block)
    return state.hexdigest()


def file_digest(path: Path, digest_cache: Path) -> str:
    """Goes by ctime as well as size and mtime, because no program can set ctime back."""
    with path.open("rb", buffering=0) as file:
        blocks = iter(lambda: file.read(_BLOCK), b"")
        status = os.fstat(file.fileno())
        if status.st_size < REMEMBERED_FROM:
            return bytes_digest(blocks)
        saved = digest_cache / f"file-{status.st_dev:x}-{status.st_ino:x}"
        stamp, _, digest = read_or_empty(saved).partition("=")
        if stamp == _stamp(status) and len(digest) == 32:
            return digest
        stable = _wait_until_stable(status)
        digest = bytes_digest(blocks)
        if stable and _stamp(os.fstat(file.fileno())) == _stamp(status):
            with suppress(OSError):
                os.fsync(file.fileno())  # or a power cut could keep the digest and lose the data
            try_write(saved, f"{_stamp(status)}={digest}")
        return digest


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size},{status.st_mtime_ns},{status.st_ctime_ns}"


def _wait_until_stable(status: os.stat_result) -> bool:
    """A second write within one tick of the file system's clock would leave the same stamp."""
    age = time.time_ns() - status.st_ctime_ns
    if status.st_ctime_ns % _SECOND == 0:  # this file system counts in seconds: too long to wait
        return age > 2 * _SECOND
    time.sleep(min(max(_CLOCK_TICK - age, 0), _CLOCK_TICK) / _SECOND)
    return True
