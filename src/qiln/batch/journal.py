"""An output that is written whole at the end of a run, such as a table.

Until then the results go to a hidden journal beside it, from which a later run carries on. A second
hidden file lists the digests of what was written, so that nobody else's file is ever replaced.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from qiln.batch.output import OutputFile
from qiln.batch.paths import beside
from qiln.batch.records import Item, parse_record
from qiln.errors import StorageError
from qiln.store.digests import bytes_digest

Items = Callable[[], Iterator[Item]]  # reads the input from its start
Joined = Callable[[], Iterator[tuple[Item, dict[str, Any]]]]  # likewise, with each one's record
Write = Callable[[BinaryIO, Joined], None]


class JournaledOutput(OutputFile):
    def __init__(self, path: str, settings: str) -> None:
        self._output = Path(path).resolve()
        self._new, self._written = beside(self._output, "new"), beside(self._output, "written")
        self._require_own()
        super().__init__(str(beside(self._output, "results")), settings)
        with self._storage_errors():
            if self._written.exists() and not self._output.exists():
                # Removing the output means starting again, unless it was never put in its place.
                if not self._new.exists():
                    self._early.clear()
                    self._file.truncate(0)
                self._written.unlink()
            self._new.unlink(missing_ok=True)

    def publish(self, items: Items, write: Write) -> None:
        """Call it once every item has its outcome."""
        with self._storage_errors():
            self._write_recovered()
            try:
                with open(self._new, "wb") as file:
                    write(file, lambda: self._joined(items()))
                    file.flush()
                    os.fsync(file.fileno())
                self._require_own()
                if self._output.exists():
                    shutil.copymode(self._output, self._new)
            except BaseException:
                self._new.unlink(missing_ok=True)
                raise
            with open(self._written, "a") as digests:
                print(_digest(self._new), file=digests, flush=True)
                os.fsync(digests.fileno())
            os.replace(self._new, self._output)

    def close(self) -> None:
        with suppress(OSError):
            if not self._path.stat().st_size:
                self._path.unlink()
        super().close()

    def _joined(self, items: Iterator[Item]) -> Iterator[tuple[Item, dict[str, Any]]]:
        changed = StorageError(
            f"the input changed during the run, so {self._output} was not written; run again"
        )
        for line in self._latest_records(self._path.stat().st_size):
            item, fields = next(items, None), parse_record(line)
            if item is None or not self._answers(fields, item):
                raise changed
            yield item, fields
        if next(items, None) is not None:
            raise changed

    def _require_own(self) -> None:
        output = self._output
        with self._storage_errors():
            if not output.exists():
                return
            if not output.is_file():
                raise StorageError(f"{output} is not a regular file; choose another --output")
            known = self._written.read_bytes() if self._written.exists() else b""
            if output.stat().st_size and _digest(output).encode() not in known:
                how = "has been changed since Qiln wrote it" if known else "exists already"
                raise StorageError(f"{output} {how}; choose another --output, or remove that file")

    def _foreign(self, number: int) -> StorageError:
        is_published = self._written.exists() and self._output.exists()
        return StorageError(
            f"result {number} that was saved for {self._output} is not of this input, template "
            "and settings; choose another --output, or remove "
            f"{'that file' if is_published else self._path} to start again"
        )

    def _shown_path(self) -> Path:
        return self._output


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return bytes_digest(iter(lambda: file.read(1 << 20), b""))
