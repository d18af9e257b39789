"""Carries on with an `--output` file of format 1, which Qiln 0.1 wrote."""

import os
from contextlib import suppress
from pathlib import Path

from qiln.progress import notice

RECORD_START = b'{"line": '


def goes_on_as_json_lines(path: str) -> bool:
    """Format 1 is JSON Lines under any name, even one that now asks for a table."""
    with suppress(OSError):
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            if file.read(len(RECORD_START)) == RECORD_START:
                if Path(path).suffix.lower() not in (".jsonl", ".ndjson", ".json"):
                    notice(f"{path} was begun as JSON Lines, and goes on so")
                return True
    return False
