"""The folder that training writes. It replaces only files that an earlier training put there."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from qiln.adapters.reader import CONFIG_FILE
from qiln.checkpoint.hub import is_local
from qiln.checkpoint.layout import HEAD_FILE
from qiln.errors import OptionError, StorageError
from qiln.store.cache import Cache
from qiln.store.digests import file_digest
from qiln.store.disk import read_or_empty, write_atomically, writing_to

OWN = ".qiln-training"  # holds the digests of what was written, and any unfinished runs
_MARKS = (HEAD_FILE, CONFIG_FILE)  # without one, a folder is never taken for finished


class TrainingFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._own = path, path / OWN
        self._record = self._own / "written.json"

    def checkpoints(self, run: str) -> Path:
        """Runs with other settings keep theirs, until one of them finishes."""
        return self._own / "runs" / run

    def publish(self, save: Callable[[Path], None]) -> None:
        """`save` writes its files into an empty folder."""
        staging = self._own / "new"
        with writing_to(self.path):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            save(staging)
            for file in staging.iterdir():  # safetensors leaves its files private
                file.chmod(staging.stat().st_mode & 0o666)
            new, old = {file.name: _digest(file) for file in staging.iterdir()}, self.own_files()
            for name in sorted(new.keys() - old.keys()):
                if os.path.lexists(self.path / name):
                    raise StorageError(
                        f"{self.path / name} is not Qiln's, and is kept; the result is in {staging}"
                    )
            write_atomically(self._record, json.dumps([*old.items(), *new.items()]))
            for name in sorted(old, key=lambda name: name not in _MARKS):
                (self.path / name).unlink()
            for name in sorted(new, key=lambda name: name in _MARKS):
                os.replace(staging / name, self.path / name)
            staging.rmdir()
            shutil.rmtree(self._own / "runs", ignore_errors=True)

    def own_files(self) -> dict[str, str]:
        """Those that are still as training wrote them, with their digests."""
        with suppress(ValueError, TypeError):
            written = {(name, digest) for name, digest in json.loads(read_or_empty(self._record))}
            names = {name for name, _ in written}
            files = (file for file in self.path.iterdir() if file.name in names and file.is_file())
            return dict({(file.name, _digest(file)) for file in files} & written)
        return {}

    def require_own(self) -> None:
        """Notes may be added to a folder of ours, but not another model."""
        names = {file.name for file in self.path.iterdir()} - {OWN, ".DS_Store"}
        foreign = names - self.own_files().keys()
        if self._own.is_dir():
            foreign = {name for name in foreign if name in _MARKS or name.endswith(".safetensors")}
        if foreign:
            raise StorageError(
                f"{self.path} holds {min(foreign)}, which Qiln did not write; "
                "train into another folder, or remove that one"
            )


@contextmanager
def training_folder(out: str | os.PathLike[str]) -> Iterator[TrainingFolder]:
    """Refuses before any work is done. A run that saved nothing leaves nothing."""
    if not os.fspath(out):
        raise OptionError("--out is empty; name a folder")
    folder = TrainingFolder(Path(out).expanduser())
    path, own, existed = folder.path, folder.path / OWN, folder.path.exists()
    with writing_to(path):
        if existed and not path.is_dir():
            raise StorageError(f"{path} is a file; train into a folder")
        if existed:
            folder.require_own()
        own.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(own / "lock").acquire(blocking=False)
        except Timeout:
            raise StorageError(f"another run is training into {path}; wait for it") from None
    with lock:
        try:
            yield folder
        finally:
            if not any(each.is_file() and each.name != "lock" for each in own.rglob("*")):
                shutil.rmtree(own, ignore_errors=True)
                if not existed:
                    with suppress(OSError):
                        path.rmdir()


def portable_name(model: str) -> str:
    """For a base model, so that the result can be used from any working folder."""
    return os.path.abspath(os.path.expanduser(model)) if is_local(model) else model


def _digest(path: Path) -> str:
    return file_digest(path, Cache().digests)
