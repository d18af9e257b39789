"""Results that finished before their turn, kept on disk until the output file reaches them."""

import os
from contextlib import suppress
from pathlib import Path

from qiln.progress import notice

_SPARE_BYTES = 1 << 20  # of records that have had their turn, before the file is written anew


class EarlyResults:
    """A hidden file beside the output, whose lock covers it. Only a later run reads it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[int, bytes] = {}
        self._held = self._spent = 0
        self._usable = True

    def add(self, number: int, line: bytes) -> None:
        self._lines[number] = line
        self._held += len(line)
        self._write(self.path, "ab", line)

    def forget(self, number: int) -> None:
        if (line := self._lines.pop(number, None)) is not None:
            self._held, self._spent = self._held - len(line), self._spent + len(line)
            if not self._lines or self._spent > max(_SPARE_BYTES, self._held):
                self._rewrite()

    def _rewrite(self) -> None:
        self._spent = 0
        new = self.path.with_suffix(".new")
        with suppress(OSError):
            if not self._lines:
                self.path.unlink(missing_ok=True)
            elif self._write(new, "wb", b"".join(self._lines.values())):
                os.replace(new, self.path)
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
