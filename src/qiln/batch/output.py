"""An output file that a later run can carry on with, however this one ends.

It is only ever appended to. The result of a line that is tried again is appended too, and says
which record it `replaces`; when the run ends it is moved there, if the disk has room for a copy.
"""

import errno
import fcntl
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

from qiln.batch.early import EarlyResults
from qiln.batch.paths import beside
from qiln.batch.records import Item, Outcome, json_line, parse_record, record, request_digest
from qiln.errors import QilnError, StorageError
from qiln.progress import notice

_RECORD_START = b'{"line": '
_REPLACES = b', "replaces": '  # the last field; inside a JSON text its quotes would be escaped
_SYNC_SECONDS = 1.0


@dataclass(frozen=True)
class _Pending:
    """A line whose record is still to be written."""

    digest: str
    replaces: int | None = None  # counted from 1, among the records that replace none
    failure: bytes | None = None  # the record that it has so far
    recovered: bytes | None = None  # its result, if a killed run had finished it early


class OutputFile:
    """Each record carries a digest of its request, so results of other work are never mixed in."""

    def __init__(self, path: str, settings: str, other_settings: Sequence[str] = ()) -> None:
        """`settings` is whatever else decides the results, such as the model.

        A file whose results were made under one of `other_settings` goes on under that one.
        """
        self.already_saved, self.uses_other_settings = 0, False
        self._settings, self._other_settings = settings, other_settings
        self._path = Path(path).resolve()
        self._pending: deque[_Pending] = deque()  # filled by the thread that reads ahead
        self._replacements: dict[int, int] = {}  # the offset of each record's latest
        self._checked = self._read_all = False
        self._synced = monotonic()
        existed = self._path.exists()
        if existed and not self._path.is_file():
            raise StorageError(f"{path} is not a regular file; use --json and a pipe instead")
        with self._storage_errors():
            self._file = self._open()
        self._early = EarlyResults(self._path, carry_on=existed)

    def remaining(self, items: Iterable[Item]) -> Iterator[Item]:
        """Checks the file's records against the first items, and returns those left to run."""
        items, retries = iter(items), []
        with self._storage_errors():
            size = self._find_replacements()
            for number, line in enumerate(self._latest_records(size), 1):
                item, fields = next(items, None), parse_record(line)
                if item is not None and "error" in fields and "request" in fields:
                    retries.append((item, number, line))
                elif item is not None and self._answers(fields, item):
                    self.already_saved += 1
                else:
                    raise self._foreign(number)
            self._file.truncate(size)
        self._checked = True
        return self._to_run(chain(retries, ((item, None, None) for item in items)))

    def write(self, item: Item, outcome: Outcome) -> None:
        """Takes the outcomes of the remaining items, in their order."""
        with self._storage_errors():
            self._write_recovered()
            self._append(self._line(item, outcome, self._pending[0].digest))

    def save_early(self, item: Item, outcome: Outcome) -> None:
        """Saves a result that must wait for earlier ones. It still goes to `write` in its turn."""
        if not isinstance(outcome, QilnError):
            digest = request_digest(self._settings, item)
            self._early.add(digest, self._line(item, outcome, digest))

    def close(self) -> None:
        with self._storage_errors(), self._file:
            if not self._checked:
                return
            self._write_recovered()
            os.fsync(self._file.fileno())
            if self._read_all and not self._pending:
                self._early.clear()
            if self._replacements:
                self._move_replacements()

    def _open(self) -> BinaryIO:
        file = open(self._path, "ab")  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                return file  # otherwise another run replaced the file before it was locked
        except BlockingIOError:
            pass
        file.close()
        raise StorageError(f"another run is writing {self._shown_path()}; wait for it")

    def _find_replacements(self) -> int:
        """Returns the file's size, without a last record that was cut off as it was written."""
        size = count = 0
        with open(self._path, "rb") as file:
            for line in file:
                # After a power cut, what was not yet synced may read as zeros.
                start = line.partition(b"\0")[0][: len(_RECORD_START)]
                if not line.endswith(b"\n") and _RECORD_START.startswith(start) and (start or size):
                    break
                if (number := _replaced_by(line)) is None:
                    count += 1
                elif 1 <= number <= count:
                    self._replacements[number] = size
                else:
                    raise self._foreign(count + 1)
                size += len(line)
        return size

    def _latest_records(self, size: int) -> Iterator[bytes]:
        """One for each line of the prompts, in their order."""
        with open(self._path, "rb") as file, open(self._path, "rb") as later:
            number = 0
            while file.tell() < size and (line := file.readline()):
                if _replaced_by(line) is not None:
                    continue
                if (number := number + 1) in self._replacements:
                    later.seek(self._replacements[number])
                    line = later.readline().rpartition(_REPLACES)[0] + b"}\n"
                yield line

    def _answers(self, fields: dict[str, Any], item: Item) -> bool:
        for settings in (self._settings, *(() if self.already_saved else self._other_settings)):
            if fields.get("request") == request_digest(settings, item):
                self.uses_other_settings |= settings != self._settings
                self._settings = settings
                return True
        return False

    def _to_run(self, left: Iterable[tuple[Item, int | None, bytes | None]]) -> Iterator[Item]:
        for item, replaces, failure in left:
            digest = request_digest(self._settings, item)
            self._pending.append(
                pending := _Pending(digest, replaces, failure, self._early.get(digest))
            )
            if pending.recovered is None:
                yield item
        self._read_all = True

    def _line(self, item: Item, outcome: Outcome, digest: str) -> bytes:
        return json_line({**record(item, outcome), "request": digest})

    def _write_recovered(self) -> None:
        while self._pending and (line := self._pending[0].recovered):
            self._append(line)

    def _append(self, line: bytes) -> None:
        pending, offset = self._pending[0], self._file.seek(0, os.SEEK_END)
        if line != pending.failure:
            if pending.replaces:
                line = b"%s%s%d}\n" % (line.removesuffix(b"}\n"), _REPLACES, pending.replaces)
            self._checked = False  # if this fails, nothing may follow the part that was written
            self._file.write(line)
            self._file.flush()
            self._checked = True
            if pending.replaces:
                self._replacements[pending.replaces] = offset
        self._pending.popleft()
        self._early.forget(pending.digest)
        if monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = monotonic()

    def _move_replacements(self) -> None:
        size, copy = self._path.stat().st_size, beside(self._path, "copy")
        try:
            copy.unlink(missing_ok=True)  # a killed run may have left one
            if shutil.disk_usage(copy.parent).free < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with open(copy, "xb") as new:
                shutil.copymode(self._path, copy)
                new.writelines(self._latest_records(size))
                new.flush()
                os.fsync(new.fileno())
            os.replace(copy, self._path)
        except OSError as error:
            notice(
                f"cannot put {self._path} in order ({error.strerror}): the results of retried "
                'lines are at its end, with "replaces"; a run with room for a copy will move them'
            )
        finally:
            if copy.exists():
                copy.unlink()

    def _foreign(self, number: int) -> StorageError:
        return StorageError(
            f"line {number} of {self._path} is not a result of these prompts and settings; "
            "choose another --output, or remove that file to start again"
        )

    def _shown_path(self) -> Path:
        return self._path

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot write {self._shown_path()}: {error.strerror or error}; "
                "mend that and run again to carry on"
            ) from error


def _replaced_by(line: bytes) -> int | None:
    _, found, rest = line[-40:].rpartition(_REPLACES)
    number = rest.removesuffix(b"}\n")
    return int(number) if found and number.isdigit() else None
