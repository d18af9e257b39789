"""An output that is written whole at the end of a run, such as a table.

Its journal stays for later runs. A second hidden file lists the digests of what was written, so
that nobody else's file is ever replaced.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import BinaryIO

from qiln.batch.compression import is_compressed, packing
from qiln.batch.keys import Keys
from qiln.batch.output import Output
from qiln.batch.paths import beside
from qiln.batch.saved import Joined, storage_errors
from qiln.errors import StorageError
from qiln.store.digests import bytes_digest
from qiln.store.migrations import results_2

Write = Callable[[BinaryIO, Joined], None]


class WholeOutput(Output):
    def __init__(self, path: str, write: Write) -> None:
        self._name, self._write = path, write  # a link's own name says how it is compressed
        super().__init__(path)

    @property
    def is_begun(self) -> bool:
        return True

    def finish(self) -> None:
        with storage_errors(self._path):
            try:
                with open(self._new, "wb") as file:
                    packs = is_compressed(self._name)
                    with packing(file, self._name) if packs else nullcontext(file) as content:
                        self._write(content, partial(self.saved.joined, self._items))
                    file.flush()
                    os.fsync(file.fileno())
                self._require_own()
                if self._path.exists():
                    shutil.copymode(self._path, self._new)
            except BaseException:
                self._new.unlink(missing_ok=True)
                raise
            self._journal.sync()
            with open(self._written, "a") as digests:
                print(_digest(self._new), file=digests, flush=True)
                os.fsync(digests.fileno())
            os.replace(self._new, self._path)

    def _open(self) -> None:
        self._new, self._written = beside(self._path, "new"), beside(self._path, "written")
        self._require_own()
        self._open_journal("results")
        self._early = beside(self._journal.path, results_2.EARLY)
        if self._written.exists() and not self._path.exists():
            # Removing the output means starting again, unless it was never put in its place.
            if not self._new.exists():
                self._journal.clear()
            self._written.unlink()
        if not self._journal.size:
            self._old_keys.unlink(missing_ok=True)
        self._new.unlink(missing_ok=True)

    def _find_saved(self, keys: Sequence[Keys]) -> None:
        self._add_journal(self._early)
        self.saved.choose_keys(self._items, keys)
        if self.saved.found:
            self.saved.match(self._items)

    def _to_remove(self) -> str:
        is_published = self._written.exists() and self._path.exists()
        return "that file" if is_published else str(self._journal.path)

    def _require_own(self) -> None:
        output = self._path
        if output.exists() and output.stat().st_size:
            known = self._written.read_bytes() if self._written.exists() else b""
            if _digest(output).encode() not in known:
                how = "has been changed since Qiln wrote it" if known else "exists already"
                raise StorageError(f"{output} {how}; choose another --output, or remove that file")


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return bytes_digest(iter(lambda: file.read(1 << 20), b""))
