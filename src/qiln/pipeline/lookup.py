"""Looks for finished work, in the cache or in a caller's folder."""

from pathlib import Path

from qiln.errors import PackageError
from qiln.progress import notice
from qiln.store.cache import Cache, Kind
from qiln.store.manifest import DamagedError, Manifest, read_manifest


def find_intact(
    folder: Path, kind: Kind, key: str, cache: Cache, *, report: bool = False
) -> Manifest | None:
    """Pass `report` when about to rebuild, so that damage is mentioned once."""
    try:
        manifest = read_manifest(folder, kind)
        if manifest.key != key:
            return None
        manifest.verify(cache)
    except PackageError as error:
        if report:
            report_damage(folder, kind, error)
        return None
    return manifest


def report_damage(folder: Path, kind: Kind, error: PackageError) -> None:
    if isinstance(error, DamagedError):
        notice(f"the {kind} in {folder} is damaged ({error.fault}); starting from an earlier stage")
