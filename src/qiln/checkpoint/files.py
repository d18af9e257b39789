"""Reads a checkpoint's small files as people save them, and names the one that is damaged."""

import json
from pathlib import Path
from typing import Any

from qiln.errors import CheckpointError
from qiln.inputs import detect_encoding
from qiln.wording import first_line, size_text

LARGEST_TEXT_FILE = 256 * 10**6
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder")


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > LARGEST_TEXT_FILE:
            raise CheckpointError(f"{path} is over the limit of {size_text(LARGEST_TEXT_FILE)}")
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: Path) -> str:
    """Takes UTF-8 or UTF-16, with or without a byte order mark, and any line ends."""
    data = read_bytes(path)
    try:
        # JSON's own rule is exact, and spares a warm start the detector's import.
        text = data.decode(
            (json.detect_encoding if path.suffix == ".json" else detect_encoding)(data)
        )
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is damaged, or is not UTF-8; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Reads a JSON object. An optional file that is not there reads as an empty one."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({first_line(error)}); mend it or fetch it again"
        ) from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object; mend it or fetch it again")
    return value
