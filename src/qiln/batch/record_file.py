"""A file of records, one a line, that is only appended to or replaced whole."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from qiln.batch.paths import beside
from qiln.store.migrations.results_1 import RECORD_START

_SYNC_SECONDS = 1.0


class RecordFile:
    """It is locked while it is open. Raises BlockingIOError if another run has it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = _locked(path)
        self._reader = open(path, "rb")  # noqa: SIM115
        self._copy: BinaryIO | None = None
        self.size = os.fstat(self._file.fileno()).st_size
        self._is_cut, self._synced = False, monotonic()

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """With their offsets. A last one that was cut off as it was written is left out."""
        offset = 0
        with open(self.path, "rb") as file:
            for line in file:
                # After a power cut, what was not yet synced may read as zeros.
                start = line.partition(b"\0")[0][: len(RECORD_START)]
                if (
                    not line.endswith(b"\n")
                    and RECORD_START.startswith(start)
                    and (start or offset)
                ):
                    self.size, self._is_cut = offset, True
                    return
                yield offset, line
                offset += len(line)

    def read(self, offset: int) -> bytes:
        """From the file as it was opened, even after `replace`."""
        self._reader.seek(offset)
        return self._reader.readline()

    def drop_cut_line(self) -> None:
        if self._is_cut:
            self._file.truncate(self.size)
            self._reader.close()  # its buffer may hold that line
            self._reader, self._is_cut = open(self.path, "rb"), False  # noqa: SIM115

    def append(self, line: bytes) -> int:
        """Returns its offset."""
        self.drop_cut_line()
        offset, unwritten, self._is_cut = self.size, memoryview(line), True
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]
        self.size, self._is_cut = offset + len(line), False
        if monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()
        return offset

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = monotonic()

    def clear(self) -> None:
        self._file.truncate(0)
        self.size = 0

    def replace(self, lines: Iterable[bytes], room: int = 0) -> None:
        """Needs `room` bytes to be free. Nothing is appended afterwards."""
        path = beside(self.path, "copy")
        try:
            path.unlink(missing_ok=True)  # a killed run may have left one
            if shutil.disk_usage(path.parent).free < room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._copy = _locked(path)
            shutil.copymode(self.path, path)
            with open(path, "ab") as file:
                file.writelines(lines)
            os.fsync(self._copy.fileno())
            os.replace(path, self.path)
        finally:
            path.unlink(missing_ok=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            if not self.path.stat().st_size:
                self.path.unlink()

    def close(self) -> None:
        with self._file, self._reader, self._copy or self._file:
            self.sync()


def _locked(path: Path) -> BinaryIO:
    file = open(path, "ab", buffering=0)  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise BlockingIOError  # another run replaced the file before it was locked
    except OSError:
        file.close()
        raise
    return file
