"""Knows a download that was given its full size at the start, and stopped before its end."""

import mmap
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from qiln.errors import CheckpointError
from qiln.wording import size_text

_LEAST_BYTES = 4096
_LEAST_OF_A_ROW = 64  # bytes; a pruned row can end in a few zeros
_LARGEST_SHARE = 1 / 8  # of a file; rows that pad a vocabulary take far less
_STARTS_AS_ZEROS = re.compile(r"lora_B|lora_embedding_A|bias")


@dataclass(frozen=True)
class Extent:
    """Where a tensor lies in its file."""

    name: str
    start: int
    end: int
    row_bytes: int  # 0 for a vector


def refuse_unfinished(path: Path, mapping: mmap.mmap, extents: Iterable[Extent]) -> None:
    """Weights can end in zeros too, but only in a few whole rows. A whole file costs one page."""
    cut = _start_of_last_zeros(mapping)
    if (count := len(mapping) - cut) < _LEAST_BYTES:
        return
    blank = [each for each in extents if each.end - cut >= _LEAST_OF_A_ROW]
    in_mid_row = any(
        each.start < cut and each.row_bytes and (each.end - cut) % each.row_bytes >= _LEAST_OF_A_ROW
        for each in blank
    )
    is_large = count > _LARGEST_SHARE * len(mapping)
    if in_mid_row or (is_large and not all(_STARTS_AS_ZEROS.search(each.name) for each in blank)):
        raise CheckpointError(
            f"{path} ends in {size_text(count)} of zeros, as an unfinished download does; "
            "delete it and fetch it again"
        )


def _start_of_last_zeros(mapping: mmap.mmap) -> int:
    end, step = len(mapping), _LEAST_BYTES
    while end:
        start = max(end - step, 0)
        if (piece := mapping[start:end]) != bytes(end - start):
            return start + len(piece.rstrip(b"\0"))
        end, step = start, min(2 * step, 2**20)
    return 0
