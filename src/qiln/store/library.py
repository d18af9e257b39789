"""What this machine has pulled or compiled: where each model came from, and what Qiln fetched."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from qiln.errors import StorageError
from qiln.store.cache import KEY_DIGITS, Cache
from qiln.store.digests import digest_of
from qiln.store.disk import read_or_empty, try_write, write_atomically, writing_to


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str  # a hub id, or an absolute path
    keys: tuple[str, ...] = ()  # of the recipes that were compiled from it, the latest last
    cache_dir: str | None = None
    # What `qiln pull` was asked for.
    revision: str | None = None
    weights: str | None = None


class Library:
    def __init__(self, cache: Cache | None = None) -> None:
        self.cache = cache or Cache()
        self._folder = self.cache.root / "models"

    def records(self) -> list[Record]:
        found = filter(None, map(_read, self._folder.glob("*.json")))
        return sorted(found, key=lambda record: record.source)

    def record(self, source: str) -> Record | None:
        return _read(self._path(source))

    def note(self, model: str | os.PathLike[str], key: str, **changes: str | None) -> None:
        """`key` is that of a package that was made from it. A read-only cache is no failure."""
        with suppress(StorageError):
            self.save(model, key, **changes)

    def save(self, model: str | os.PathLike[str], key: str, **changes: str | None) -> Record:
        """As `note`, for a record that must not be lost."""
        source = source_of(model)
        before = self.record(source)
        record, key = before or Record(source), key[:KEY_DIGITS]
        keys = (*(other for other in record.keys if other != key), key)
        record = msgspec.structs.replace(record, keys=keys, **changes)
        if record != before:
            with writing_to(self.cache.root):
                self._folder.mkdir(parents=True, exist_ok=True)
                write_atomically(self._path(source), msgspec.json.encode(record).decode())
        return record

    def forget(self, source: str) -> None:
        with writing_to(self._folder):
            self._path(source).unlink(missing_ok=True)

    def downloads(self, repository: Path) -> set[Path]:
        """The files that Qiln itself has put into that folder of the Hugging Face cache."""
        return set(map(Path, read_or_empty(self._downloads(repository)).splitlines()))

    def set_downloads(self, repository: Path, files: Iterable[Path]) -> None:
        if text := "\n".join(sorted(map(os.fspath, files))):
            try_write(self._downloads(repository), text)
            return
        with writing_to(self._folder):
            self._downloads(repository).unlink(missing_ok=True)

    def _path(self, source: str) -> Path:
        return self._folder / f"{digest_of(source)}.json"

    def _downloads(self, repository: Path) -> Path:
        return self._folder / f"{digest_of(os.path.abspath(repository))}.downloads"


def source_of(model: str | os.PathLike[str]) -> str:
    """The same for every spelling of a path."""
    path = os.path.expanduser(model)
    is_path = os.path.exists(path) or os.path.isdir(path.rpartition(":")[0])
    return os.path.abspath(path) if is_path else path


def _read(path: Path) -> Record | None:
    try:
        return msgspec.json.decode(read_or_empty(path), type=Record)
    except msgspec.DecodeError:
        return None
