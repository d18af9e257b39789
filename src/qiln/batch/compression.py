"""Compressed files. One that is read is known by its first bytes, and one to write by its name."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

_MODULES = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "lzma"}
_FIRST_BYTES = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE)",
    "lzma": rb"\xfd7zXZ\0",
}


def is_compressed(path: str) -> bool:
    return Path(path).suffix.lower() in _MODULES


def inner_suffix(path: str) -> str:
    """Of both `a.csv` and `a.csv.gz`, it is `.csv`."""
    return Path(Path(path).stem if is_compressed(path) else path).suffix.lower()


def unpacking(stream: BinaryIO, start: bytes) -> Any:
    """A reader of the stream's content, or None if it is not compressed."""
    for module, pattern in _FIRST_BYTES.items():
        if re.match(pattern, start):
            return import_module(module).open(stream, "rb")
    return None


def packing(file: BinaryIO, path: str) -> Any:
    """A writer for a path that `is_compressed`. Closing it leaves `file` open."""
    module = import_module(_MODULES[Path(path).suffix.lower()])
    if module.__name__ == "gzip":  # it would record the name of the hidden file, and the time
        return module.GzipFile("", "wb", 6, file, mtime=0)
    return module.open(file, "wb")
