"""Pieces of messages that several stages share."""

import sys
from collections.abc import Iterable


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Gives "; did you mean X?" for the nearest known word, or nothing if none is near."""
    from difflib import get_close_matches

    matches = get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f"; did you mean {matches[0]}?" if matches else ""


def install_command(extra: str) -> str:
    """Through this Python: another one's pip would not find Qiln, and ask an index for its name."""
    from shlex import quote

    return f"{quote(sys.executable)} -m pip install 'qiln[{extra}]'"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def first_line(error: BaseException, limit: int = 200) -> str:
    """A library's complaint, cut down to fit in one of our own."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit] if lines else type(error).__name__


def clock_text(seconds: float) -> str:
    """Such as "4.5 s", "12:05" or "1:02:03"."""
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"
