"""The prefix cache's files. Processes share them without locks.

A file appears whole, by renaming, and ends with a checksum of its name and contents. Whatever else
happens to it, such as another process deleting it or a power cut, makes it a miss.
"""

import os
import re
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from xxhash import xxh3_128

from qiln.errors import StorageError
from qiln.runner import MemoryKind
from qiln.store.disk import writing_to

_OURS = re.compile(rf"[0-9a-f]{{32}}\.({'|'.join(get_args(MemoryKind))}|rows)(\.\w+\.draft)?")
_CHECKSUM_BYTES = 16
_BLOCK = 4096  # a file takes whole blocks of the disk
_ROOM_SHARE = 16  # the folder is measured again after each such part of its limit is written


class PrefixFolder:
    def __init__(self, parent: str | os.PathLike[str], limit: int) -> None:
        # A folder of its own can be private, and trimmed, whatever else the parent holds.
        self.path = Path(parent).expanduser().absolute() / f"qiln-prefixes-{os.geteuid()}"
        self._limit = limit
        self._room = 0
        self._make()

    def _make(self) -> None:
        with writing_to(self.path.parent):
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            status = self.path.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                raise StorageError(
                    f"{self.path} is a link, or another user's; choose another prefix_cache_dir"
                )
            self.path.chmod(0o700)

    def __contains__(self, name: str) -> bool:
        return os.path.isfile(f"{self.path}/{name}")

    def read(self, name: str, into: Any) -> bool:
        """Fills a buffer. On False, it holds rubbish."""
        with suppress(OSError):
            with open(self.path / name, "rb") as file:
                size, rest = file.readinto(into), file.read(_CHECKSUM_BYTES + 1)
            if size == len(into) and rest == _checksum(name, into):
                return True
        with suppress(OSError):
            os.unlink(self.path / name)
        return False

    def write(self, name: str, data: Any, used_ns: int, unchanged: Callable[[], bool]) -> None:
        """Keeps `data`, unless it changed meanwhile. The files used longest ago make room."""
        with suppress(FileNotFoundError):
            os.utime(self.path / name, ns=(used_ns, used_ns))
            return
        size = _on_disk(len(data) + _CHECKSUM_BYTES)
        if size > self._limit or not unchanged():
            return
        self._make()  # again, as it may have been deleted, or another put in its place
        if size > self._room:
            self._room = max(size, self._limit // _ROOM_SHARE)
            self.trim(self._room)
        self._room -= size
        handle, draft = tempfile.mkstemp(".draft", f"{name}.", self.path)
        try:
            with open(handle, "wb") as file:
                file.write(data)
                file.write(_checksum(name, data))
            if unchanged():
                with suppress(FileNotFoundError):  # another process has trimmed the draft away
                    os.utime(draft, ns=(used_ns, used_ns))
                    os.replace(draft, self.path / name)
        finally:
            Path(draft).unlink(missing_ok=True)

    def trim(self, room: int = 0) -> None:
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        files.append((status.st_mtime_ns, _on_disk(status.st_size), entry.path))
        excess = sum(size for _, size, _ in files) + room - self._limit
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            Path(path).unlink(missing_ok=True)
            excess -= size


def _checksum(name: str, data: Any) -> bytes:
    state = xxh3_128(name.encode())
    state.update(data)
    return state.digest()


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
