"""Results that finished before their turn, kept on disk until the output file reaches them."""

import os
from contextlib import suppress
from pathlib import Path

from qiln.batch.paths import beside
from qiln.batch.records import parse_record
from qiln.progress import notice

_SPARE_BYTES = 1 << 20  # of records that have had their turn, before the file is written anew


class EarlyResults:
    """A hidden file beside the output, whose lock covers it. Records are found by their digest."""

    def __init__(self, output: Path, carry_on: bool) -> None:
        self._path = beside(output, "early")
        self._lines: dict[str, bytes] = {}
        self._spent, self._usable = 0, True
        if carry_on:
            with suppress(OSError), open(self._path, "rb") as file:
                for line in file:
                    if isinstance(digest := parse_record(line).get("request"), str):
                        self._lines[digest] = line
        self._rewrite()  # which also drops a record that was cut off

    def get(self, digest: str) -> bytes | None:
        return self._lines.get(digest)

    def add(self, digest: str, line: bytes) -> None:
        self._lines[digest] = line
        self._write(self._path, "ab", line)

    def forget(self, digest: str) -> None:
        if (line := self._lines.pop(digest, None)) is not None:
            self._spent += len(line)
            if not self._lines or self._spent > _SPARE_BYTES:
                self._rewrite()

    def clear(self) -> None:
        self._lines.clear()
        self._rewrite()

    def _rewrite(self) -> None:
        self._spent = 0
        new = self._path.with_suffix(".new")
        with suppress(OSError):
            if not self._lines:
                self._path.unlink(missing_ok=True)
            elif self._write(new, "wb", b"".join(self._lines.values())):
                os.replace(new, self._path)
            new.unlink(missing_ok=True)

    def _write(self, path: Path, mode: str, data: bytes) -> bool:
        """The run can go on without this file, so a failure costs only a notice."""
        try:
            if self._usable:
                with open(path, mode) as file:
                    file.write(data)
        except OSError as error:
            self._usable = False
            notice(f"cannot write {path} ({error.strerror}); results are saved only in their turn")
        return self._usable
