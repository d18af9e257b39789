"""The hidden files that go with an output file."""

from pathlib import Path

from xxhash import xxh3_64_hexdigest

_LONGEST_NAME = 50  # characters, of up to four bytes each; a file system allows 255 bytes


def beside(output: Path, suffix: str) -> Path:
    name = output.name
    if len(name) > _LONGEST_NAME:
        name = name[:_LONGEST_NAME] + xxh3_64_hexdigest(ascii(name).encode())
    return output.with_name(f".{name}.{suffix}")
