"""Notices when a mapped file is rewritten under a loaded model."""

import os
from typing import BinaryIO

from qiln.errors import PackageError
from qiln.store.artifacts import Package
from qiln.store.digests import bytes_digest
from qiln.store.manifest import read_manifest

_BLOCK = 2**20


class WatchedFile:
    """Follows the open file, not its name: one that is removed or replaced keeps its content."""

    def __init__(self, package: Package, name: str) -> None:
        self._path = package.folder / name
        self.file: BinaryIO = self._path.open("rb")
        self._status = os.fstat(self.file.fileno())
        self._package, self._name = package, name

    def was_touched(self) -> bool:
        """Whether it may have been written since the last call. Raises if it differs now."""
        old, new = self._status, os.fstat(self.file.fileno())
        if (old.st_ctime_ns, old.st_size) == (new.st_ctime_ns, new.st_size):
            return False
        # Linking and removing a file change its ctime too, and the cache does both.
        relinked = old.st_nlink != new.st_nlink and old.st_mtime_ns == new.st_mtime_ns
        if old.st_size != new.st_size or not (relinked or self._is_intact()):
            raise self.changed()
        self._status = new
        return not relinked

    def changed(self) -> PackageError:
        return PackageError(
            f"{self._path} was changed while the model was loaded; load the model again, and "
            "update a package by renaming a new folder into its place"
        )

    def _is_intact(self) -> bool:
        try:
            manifest = read_manifest(self._package.folder, "package")
        except PackageError:
            return False
        self.file.seek(0)
        found = self._name, bytes_digest(iter(lambda: self.file.read(_BLOCK), b""))
        listed = ((each.name, each.xxh128) for each in manifest.files)
        return manifest.key == self._package.key and found in listed
