"""Moves finished files into place, so that a folder holds either all of a thing or no manifest.

A folder may also hold other people's files, and those are never replaced or deleted. To know its
own files after a crash, or when the manifest is damaged, Qiln lists them in a hidden claim file.
"""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from qiln.errors import PackageError, StorageError
from qiln.store.cache import Cache, Kind
from qiln.store.digests import digest_of
from qiln.store.disk import files_under, is_inner_path, read_or_empty, writing_to
from qiln.store.manifest import Manifest, claim_name, manifest_name, read_manifest

Fill = Callable[[Path], None]  # writes the files, the manifest included, into an empty folder


def publish_in_cache(cache: Cache, kind: Kind, key: str, fill: Fill) -> Manifest:
    """The caller holds the entry's lock."""
    with writing_to(cache.root):
        cache.shelf(kind).mkdir(parents=True, exist_ok=True)
        _publish(cache.staging / f"{kind}-{key}", cache.shelf(kind) / key, kind, fill, cached=True)
    return read_manifest(cache.shelf(kind) / key, kind)


def publish_at(folder: Path, cache: Cache, kind: Kind, fill: Fill) -> Manifest:
    """Publishes in a folder that the caller chose."""
    with writing_to(folder), cache.lock(f"folder-{digest_of(str(folder.resolve()))}"):
        if folder.exists() and not folder.is_dir():
            raise StorageError(f"{folder} is a file; give a folder for the {kind}")
        existed = folder.exists()
        try:
            _publish(folder / f".qiln-{kind}.staging", folder, kind, fill, cached=False)
        except BaseException:
            if not existed:
                with suppress(OSError):
                    folder.rmdir()
            raise
        manifest = read_manifest(folder, kind)
        manifest.verify(cache)  # moving a file voids its remembered hash; spare the first reader
        return manifest


def own_files(folder: Path, kind: Kind) -> set[str]:
    names = set(read_or_empty(folder / claim_name(kind)).split("\n"))
    with suppress(PackageError):
        names.update(record.name for record in read_manifest(folder, kind).files)
    return {name for name in names if is_inner_path(name)} | {manifest_name(kind)}


def withdraw(folder: Path, kind: Kind) -> None:
    """Deletes Qiln's files, and the folder too if that empties it. Open files stay readable."""
    names = own_files(folder, kind)
    (folder / manifest_name(kind)).unlink(missing_ok=True)
    _delete(folder, names)
    (folder / claim_name(kind)).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _publish(staging: Path, folder: Path, kind: Kind, fill: Fill, *, cached: bool) -> None:
    shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
    try:
        staging.mkdir(parents=True)
        fill(staging)
        names = set(files_under(staging))
        if not folder.exists():
            _claim(staging, staging, kind, names)
            os.rename(staging, folder)
            return
        earlier = own_files(folder, kind)
        in_the_way = sorted(name for name in names - earlier if os.path.lexists(folder / name))
        if in_the_way and not cached:
            raise StorageError(
                f"{folder / in_the_way[0]} is not part of an earlier {kind}, so it will not be "
                "overwritten; choose another folder"
            )
        _move_in(staging, folder, kind, names, earlier)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_in(staging: Path, folder: Path, kind: Kind, names: set[str], earlier: set[str]) -> None:
    manifest = manifest_name(kind)
    _claim(staging, folder, kind, names | earlier)
    (folder / manifest).unlink(missing_ok=True)
    _delete(folder, earlier - names)
    for name in [*sorted(names - {manifest}), manifest]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staging / name, folder / name)
    if earlier - names:
        _claim(staging, folder, kind, names)


def _delete(folder: Path, names: Collection[str]) -> None:
    root = folder.resolve()
    for name in names:
        path = folder / name
        if path.parent.resolve().is_relative_to(root) and not path.is_dir():
            path.unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()


def _claim(staging: Path, folder: Path, kind: Kind, names: Collection[str]) -> None:
    draft = staging / claim_name(kind)
    draft.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")
    os.replace(draft, folder / draft.name)
