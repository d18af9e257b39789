"""Ways to change and compare files in a test."""

import json
import os

from qiln.checkpoint.weights import float_tensors, read_shards, weight_files


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    """Keeps the file's size and modification time."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    overwrite_unseen(path, data)


def overwrite_unseen(path, data):
    status = path.stat()
    assert len(data) == status.st_size
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def read_weights(folder):
    """The tensors of a float checkpoint, in one file or in shards."""
    files = weight_files(folder, os.listdir(folder), str(folder))
    return float_tensors(read_shards(folder, files), str(folder))
