"""Lists and removes what the cache holds."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from qiln.errors import PackageError
from qiln.store.cache import KEY_DIGITS, KINDS, Cache, Kind
from qiln.store.disk import writing_to
from qiln.store.manifest import Manifest, claim_name, read_manifest
from qiln.store.publish import own_files, withdraw

# A recipe's key, followed for a part or package by a key of its own.
_KEY = rf"([0-9a-f]{{{KEY_DIGITS}}})(-[0-9a-f]{{{KEY_DIGITS}}})?"


@dataclass(frozen=True)
class Entry:
    kind: Kind
    folder: Path
    manifest: Manifest | None  # None: damaged, or from a newer release
    sizes: dict[int, int]  # by inode, because hard links share their bytes

    @property
    def key(self) -> str:
        return self.manifest.key if self.manifest else self.folder.name


def list_entries(cache: Cache, key: str = "") -> list[Entry]:
    """With the `key` of a recipe, only what the shelves hold of that."""
    found = [
        _entry(kind, cache.shelf(kind) / name)
        for kind in KINDS
        for name in _names_in(cache.shelf(kind))
        if name.startswith(key) and re.fullmatch(_KEY, name)
    ]
    # QEfficient's classes export to <root>/<class>-<hash>, and compile into that folder.
    for folder in () if key else cache.root.glob("QE*-" + "[0-9a-f]" * KEY_DIGITS):
        found += [_entry("package", path.parent) for path in folder.rglob(claim_name("package"))]
        found.append(_entry("export", folder))
    return sorted((e for e in found if e.sizes), key=lambda entry: entry.key[:KEY_DIGITS])


def leftover_exports(cache: Cache, entries: Sequence[Entry]) -> list[Entry]:
    """Those that may only have served a compile. One that nothing was compiled from did not."""
    from qiln.store.migrations import may_be_left_by_a_compile

    compiled = {
        entry.key[:KEY_DIGITS]
        for entry in entries
        if entry.kind != "export" and entry.folder.parent == cache.shelf(entry.kind)
    }
    return [
        entry
        for entry in entries
        if entry.folder.parent == cache.shelf("export")
        and entry.key in compiled
        and entry.manifest
        and may_be_left_by_a_compile(entry.manifest.content)
    ]


def unrecorded(cache: Cache) -> dict[str, set[str]]:
    """By hub id, the recipes' keys of packages from before the library kept records."""
    keys: dict[str, set[str]] = {}
    for folder in cache.shelf("package").glob("*"):
        with suppress(PackageError):
            if re.fullmatch(_KEY, folder.name) and (hub_id := _unrecorded_source(folder)):
                keys.setdefault(hub_id, set()).add(folder.name[:KEY_DIGITS])
    return keys


@lru_cache(4096)
def _unrecorded_source(folder: Path) -> str | None:
    from qiln.store.migrations import unrecorded_hub_id

    return unrecorded_hub_id(read_manifest(folder, "package").content)


def disk_use(entries: Iterable[Entry]) -> int:
    return sum({inode: size for entry in entries for inode, size in entry.sizes.items()}.values())


def remove_entry(cache: Cache, entry: Entry) -> None:
    """Waits for any compile that is reading it. A process that is running it carries on."""
    with cache.lock(entry.key[:KEY_DIGITS]), writing_to(entry.folder):
        withdraw(entry.folder, entry.kind)


def remove_digests(cache: Cache) -> None:
    with writing_to(cache.digests):
        for saved in cache.digests.glob("*"):
            if re.fullmatch(r"file-[0-9a-f]+-[0-9a-f]+|hub-[0-9a-f]{32}", saved.name):
                saved.unlink(missing_ok=True)


def sweep_staging(cache: Cache) -> None:
    """Deletes what killed processes left half written. The caller holds no lock."""
    for folder in list(cache.staging.glob("*")):
        if match := re.fullmatch(rf"(?:{'|'.join(KINDS)})-{_KEY}", folder.name):
            with cache.lock(match[1], wait=False) as abandoned:
                if abandoned:
                    shutil.rmtree(folder, ignore_errors=True)


def _names_in(shelf: Path) -> list[str]:
    """A server asks for each of its models, and a glob would compile a pattern every time."""
    try:
        return os.listdir(shelf)
    except OSError:
        return []


def _entry(kind: Kind, folder: Path) -> Entry:
    sizes = {}
    for name in own_files(folder, kind):
        with suppress(OSError):
            status = (folder / name).stat()
            sizes[status.st_ino] = status.st_size
    try:
        return Entry(kind, folder, read_manifest(folder, kind), sizes)
    except PackageError:
        return Entry(kind, folder, None, sizes)
