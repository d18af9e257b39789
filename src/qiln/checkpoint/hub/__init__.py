"""Finds a model's files: in a local folder, in the Hugging Face cache, or on the hub.

What is already downloaded is found without the network, and without importing the hub's client.
Other programs share that cache, so only the client writes to it, and a branch that already stands
for a downloaded commit there is never moved.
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
from qiln.record import Record
from qiln.store.cache import Cache
from qiln.store.digests import digest_of
from qiln.store.disk import try_write

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_IN_SUBFOLDERS = ("additional_chat_templates/*.jinja", "*/*.gguf", "[0-9]*_*/*")


@dataclass(frozen=True, eq=False, repr=False)
class Repository(Record):
    """A local folder, or one commit of a hub repository that may be only partly downloaded."""

    name: str
    folder: Path
    files: frozenset[str]  # all that it offers, downloaded or not
    hub: Hub | None = None  # None for a local folder
    unreachable: str | None = None  # why the hub could not say whether `files` is everything
    selection: str | None = None  # a GGUF file's name or quantisation type

    def has(self, names: Sequence[str]) -> bool:
        return all((self.folder / name).is_file() for name in names)

    def fetch(self, names: Sequence[str]) -> None:
        missing = [name for name in names if not self.has([name])]
        if missing:
            self._download(missing)
        if names and self.hub and not self.hub.is_offline() and not _snapshot(self.name, self.hub):
            from qiln.checkpoint.hub.download import download_file

            download_file(self.name, self.hub.revision or "main", names[0], self.hub)

    def _download(self, missing: Sequence[str]) -> None:
        if self.hub is None or self.unreachable or missing[0] not in self.files:
            advice = self.unreachable or "copy or download the checkpoint again"
            raise CheckpointError(f"{self.name} is incomplete: it lacks {missing[0]}; {advice}")
        if self.hub.is_offline():
            raise CheckpointError(_offline_message(f"{missing[0]} of {self.name}", self.hub))
        from qiln.checkpoint.hub.download import download_files
        from qiln.store.library import Library

        try:
            download_files(self.name, self.folder.name, missing, self.hub)
        finally:  # `qiln rm` removes these, and nothing else of that cache
            library, folder = Library(), self.folder.absolute()
            fetched = {folder / name for name in missing if self.has([name])}
            if fetched:
                root = folder.parent.parent
                library.set_downloads(root, library.downloads(root) | fetched)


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
    downloaded = as_downloaded(os.fspath(name), hub)
    name, selection = split_selection(os.fspath(name))
    try:
        if hub.is_offline():
            raise CheckpointError(_offline_message(name, hub))
        from qiln.checkpoint.hub.download import list_files

        pinned = replace(hub, revision=downloaded.folder.name) if downloaded else hub
        commit, files = list_files(name, pinned)
    except CheckpointError as error:
        if downloaded is None:
            raise
        return replace(downloaded, unreachable=str(error))
    try_write(_listing(name, commit), json.dumps({"files": files}))
    snapshot = repository_root(name, hub) / "snapshots" / commit
    return Repository(name, snapshot, frozenset(files), hub, selection=selection)


def known_repository(name: str | os.PathLike[str], hub: Hub) -> Repository | None:
    """A local folder or file, or a snapshot whose list of files is on this machine."""
    if is_local(name):
        if hub.revision is not None:
            raise OptionError(f"revision applies to hub ids, but {name} is a local folder or file")
        return _local(os.fspath(name))
    hub_id, selection = split_selection(os.fspath(name))
    if hub_id.endswith(".gguf") and not selection:
        raise CheckpointError(f"there is no file {name}; for one on the hub, write owner/name:FILE")
    if not isinstance(name, str) or not _HUB_ID.fullmatch(hub_id):
        raise CheckpointError(
            f"there is no folder {os.fspath(name)!r}, and it is not a hub id such as owner/name"
        )
    snapshot = _snapshot(hub_id, hub)
    if snapshot is None:
        return None
    clients_own = snapshot.parent.parent / "trees" / f"{snapshot.name}.json"  # newer ones keep it
    for listing in (_listing(hub_id, snapshot.name), clients_own):
        with suppress(OSError, ValueError, KeyError, TypeError):
            files = frozenset(json.loads(listing.read_bytes())["files"])
            return Repository(hub_id, snapshot, files, hub, selection=selection)
    return None


def as_downloaded(name: str, hub: Hub) -> Repository | None:
    """A hub id's snapshot, taken to offer just the files that it has."""
    name, selection = split_selection(name)
    snapshot = _snapshot(name, hub)
    if snapshot is None:
        return None
    return Repository(name, snapshot, _files_in(snapshot), hub, selection=selection)


def is_downloaded(name: str, hub: Hub) -> bool:
    hub_id = split_selection(name)[0]
    return bool(_HUB_ID.fullmatch(hub_id) and _snapshot(hub_id, hub))


def is_local(name: str | os.PathLike[str]) -> bool:
    path = os.path.expanduser(name)
    return os.path.exists(path) or os.path.isdir(split_selection(path)[0])


def split_selection(name: str) -> tuple[str, str | None]:
    """Parts `owner/name:Q4_K_M`."""
    repository, _, selection = name.rpartition(":")
    return (repository, selection) if repository and selection else (name, None)


def _local(name: str) -> Repository:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return Repository(name, path, _files_in(path))
    if not path.exists():
        name, selection = split_selection(name)
        return replace(_local(name), selection=selection)
    if path.suffix != ".gguf" and not _starts_as_gguf(path):  # Ollama's files have no suffix
        raise CheckpointError(f"{name} is a file; give the folder that holds it and its config")
    beside = (file.name for file in path.parent.glob("*.gguf") if file.is_file())  # for its mmproj
    return Repository(name, path.parent, frozenset([path.name, *beside]), selection=path.name)


def _starts_as_gguf(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False


def _listing(name: str, commit: str) -> Path:
    return Cache().digests / f"hub-{digest_of(['files', name, commit])}"


def repository_root(name: str, hub: Hub) -> Path:
    return hub.downloads() / f"models--{name.replace('/', '--')}"


def _snapshot(name: str, hub: Hub) -> Path | None:
    root, revision = repository_root(name, hub), hub.revision or "main"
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
    nested = (path for pattern in _IN_SUBFOLDERS for path in folder.glob(pattern))
    return frozenset(files | {path.relative_to(folder).as_posix() for path in nested})


def _offline_message(what: str, hub: Hub) -> str:
    return (
        f"{what} is not in {hub.downloads()}, and offline mode is on; "
        "turn off --offline and HF_HUB_OFFLINE to download it"
    )
