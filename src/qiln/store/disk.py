"""Small file operations that the store and its users share."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qiln.errors import StorageError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
UNWRITABLE = (*_FULL, errno.EACCES, errno.EPERM, errno.EROFS)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        with _as_os_errors():
            yield
    except OSError as error:
        advice = "free some space" if error.errno in _FULL else "check the path and its permissions"
        about = f" ({error.filename})" if error.filename and error.errno not in _FULL else ""
        raise StorageError(
            f"cannot write to {folder}: {error.strerror or error}{about}; "
            f"{advice}, or choose another folder (QILN_HOME moves the cache)"
        ) from error


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """safetensors gives the system's error only in the text of its own."""
    try:
        yield
    except Exception as error:
        code = re.search(r"\(os error (\d+)\)", str(error))
        if code and type(error).__name__ == "SafetensorError":
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def try_write(path: Path, text: str) -> None:
    """For a file that only saves work next time, so that failing to write it is no failure."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError):
        return ""


def link_or_copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except OSError:  # another file system, or one without hard links
        import shutil

        shutil.copyfile(source, destination)


def files_under(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())


def is_inner_path(name: object) -> bool:
    """Whether a name that was read from a file stays inside its folder."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and all(part not in ("", ".", "..") for part in name.split("/"))
    )
