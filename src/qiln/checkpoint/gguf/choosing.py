"""Which of a repository's GGUF files a name stands for. A warm start needs no more than this."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from qiln.errors import CheckpointError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_COMPANION = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)  # files that are not the model
_MOST_LISTED = 30


def parts_of(file: str) -> list[str]:
    """All the parts of a split file, from any one of them."""
    part = _PART.search(file)
    if part is None:
        return [file]
    numbers = range(1, max(int(part[2]), 1) + 1)
    return [_PART.sub(f"-{number:05}-of-{part[2]}", file) for number in numbers]


def is_model(file: str) -> bool:
    return file.endswith(".gguf") and not _COMPANION.search(PurePosixPath(file).name)


def chosen_files(offered: Collection[str], selection: str | None, name: str) -> list[str]:
    """`selection` is a file's name, or how it ends, such as Q4_K_M. One model needs neither."""
    if selection is not None and selection in offered:
        return parts_of(selection)
    models = {
        _PART.sub("", file).removesuffix(".gguf"): file
        for file in sorted(offered)
        if is_model(file)
    }
    if not models:
        raise CheckpointError(f"{name} has no GGUF file of a model")
    ending = re.escape((selection or "").removesuffix(".gguf"))
    wanted = re.compile(rf"(^|[-./]|(?<![A-Z\d])_|(?<=\db)_){ending}$", re.IGNORECASE)
    matching = [stem for stem in models if selection is None or wanted.search(stem)]
    if len(matching) == 1:
        return parts_of(models[matching[0]])
    choices = [re.split(r"[-./]", stem)[-1] for stem in matching or models]
    if len(set(choices)) < len(choices):
        choices = [models[stem] for stem in matching or models]
    fault = "several GGUF files" if matching else f"no GGUF file for {selection}"
    listed = ", ".join(choices[:_MOST_LISTED])
    raise CheckpointError(f"{name} has {fault}; write {name}:CHOICE, with one of {listed}")
