"""Finds a model's files: in a local folder, in the Hugging Face cache, or on the hub.

What is already downloaded is found without the network, and without importing the hub's client.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from qiln.checkpoint.hub.settings import Hub as Hub
from qiln.errors import CheckpointError, OptionError
from qiln.store.disk import try_write

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Repository:
    """A local folder, or one commit of a hub repository that may be only partly downloaded."""

    name: str
    folder: Path
    files: frozenset[str]  # all that it offers, downloaded or not
    hub: Hub | None = None  # None for a local folder
    unreachable: str | None = None  # why the hub could not say whether `files` is everything

    def has(self, names: Sequence[str]) -> bool:
        return all((self.folder / name).is_file() for name in names)

    def fetch(self, names: Sequence[str]) -> None:
        missing = [name for name in names if not self.has([name])]
        if not missing:
            return
        if self.hub is None or self.unreachable or missing[0] not in self.files:
            advice = self.unreachable or "copy or download the checkpoint again"
            raise CheckpointError(f"{self.name} is incomplete: it lacks {missing[0]}; {advice}")
        if self.hub.is_offline():
            raise CheckpointError(_offline_message(f"{missing[0]} of {self.name}", self.hub))
        from qiln.checkpoint.hub.download import download_files

        download_files(self.name, self.folder.name, missing, self.hub)


def locate(name: str | os.PathLike[str], patterns: Sequence[str], hub: Hub | None = None) -> Path:
    """Returns a local folder, or a snapshot that has the files which match the patterns."""
    repository = open_repository(name, hub or Hub())
    if repository.hub is not None:
        matching = (f for f in repository.files if any(fnmatchcase(f, p) for p in patterns))
        repository.fetch(sorted(matching))
    return repository.folder


def open_repository(name: str | os.PathLike[str], hub: Hub) -> Repository:
    """Asks the hub only when this machine does not know the repository's list of files."""
    known = known_repository(name, hub)
    if known is not None:
        return known
    name = os.fspath(name)
    try:
        if hub.is_offline():
            raise CheckpointError(_offline_message(name, hub))
        from qiln.checkpoint.hub.download import list_files

        commit, files = list_files(name, hub)
    except CheckpointError as error:
        downloaded = as_downloaded(name, hub)
        if downloaded is None:
            raise
        return replace(downloaded, unreachable=str(error))
    root = _repository_root(name, hub)
    try_write(root / "qiln" / f"{commit}.json", json.dumps({"files": files}))
    if hub.revision != commit:
        try_write(root / "refs" / (hub.revision or "main"), commit)
    return Repository(name, root / "snapshots" / commit, frozenset(files), hub)


def known_repository(name: str | os.PathLike[str], hub: Hub) -> Repository | None:
    """A local folder, or a snapshot whose list of files is on this machine."""
    path = Path(os.path.expanduser(name))
    if os.fspath(name) and os.path.isdir(path):
        if hub.revision is not None:
            raise OptionError(f"revision applies to hub ids, but {name} is a local folder")
        return Repository(os.fspath(name), path, _files_in(path))
    if os.path.isfile(path):
        raise CheckpointError(f"{name} is a file; give the folder that holds it and its config")
    if not isinstance(name, str) or not _HUB_ID.fullmatch(name):
        raise CheckpointError(
            f"there is no folder {os.fspath(name)!r}, and it is not a hub id such as owner/name"
        )
    snapshot = _snapshot(name, hub)
    if snapshot is None:
        return None
    # Newer hub clients keep the same list in `trees`.
    for keeper in ("qiln", "trees"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            listing = snapshot.parent.parent / keeper / f"{snapshot.name}.json"
            files = frozenset(json.loads(listing.read_bytes())["files"])
            return Repository(name, snapshot, files, hub)
    return None


def as_downloaded(name: str, hub: Hub) -> Repository | None:
    """A hub id's snapshot, taken to offer just the files that it has."""
    snapshot = _snapshot(name, hub)
    return Repository(name, snapshot, _files_in(snapshot), hub) if snapshot else None


def _repository_root(name: str, hub: Hub) -> Path:
    return hub.downloads() / f"models--{name.replace('/', '--')}"


def _snapshot(name: str, hub: Hub) -> Path | None:
    root, revision = _repository_root(name, hub), hub.revision or "main"
    if ".." in revision or revision.startswith("/"):
        raise OptionError(f"revision {revision!r} is not a branch, tag or commit")
    if not _COMMIT.fullmatch(revision):
        try:
            revision = (root / "refs" / revision).read_text().strip()
        except (OSError, ValueError):
            return None
    snapshot = root / "snapshots" / revision
    return snapshot if _COMMIT.fullmatch(revision) and snapshot.is_dir() else None


def _files_in(folder: Path) -> frozenset[str]:
    try:
        with os.scandir(folder) as entries:
            files = {entry.name for entry in entries if entry.is_file()}
    except OSError as error:
        raise CheckpointError(f"cannot read {folder}: {error.strerror}") from error
    templates = folder.glob("additional_chat_templates/*.jinja")
    return frozenset(files | {path.relative_to(folder).as_posix() for path in templates})


def _offline_message(what: str, hub: Hub) -> str:
    return (
        f"{what} is not in {hub.downloads()}, and offline mode is on; "
        "turn off --offline and HF_HUB_OFFLINE to download it"
    )
