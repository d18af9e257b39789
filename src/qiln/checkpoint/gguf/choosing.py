"""Which of a repository's GGUF files a name stands for. A warm start needs no more than this."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from qiln.errors import CheckpointError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
# A model that was quantised with an importance matrix may say so, beside its type.
_NO_MODEL = re.compile(r"mmproj|^(?!.*(?<![a-z\d])([it]?q\d|(mx|nv)fp4)).*imatrix", re.IGNORECASE)
# Whole models say MTP too, but not at the start, nor as a folder's name.
_DRAFT = re.compile(r"(^|/)(mtp|dflash|dspark|eagle3)[-/]", re.IGNORECASE)
_MOST_LISTED = 30


def parts_of(file: str) -> list[str]:
    """All the parts of a split file, from any one of them."""
    part = _PART.search(file)
    if part is None:
        return [file]
    numbers = range(1, max(int(part[2]), 1) + 1)
    return [_PART.sub(f"-{number:05}-of-{part[2]}", file) for number in numbers]


def is_model(file: str) -> bool:
    return _has_weights(file) and not is_draft(file)


def is_draft(file: str) -> bool:
    return _DRAFT.search(file) is not None


def _has_weights(file: str) -> bool:
    name = PurePosixPath(file).name
    return name.endswith(".gguf") and not name.startswith("._") and not _NO_MODEL.search(name)


def chosen_files(offered: Collection[str], selection: str | None, name: str) -> list[str]:
    """`selection` is a file's name, or how it ends, such as Q4_K_M. One model needs neither."""
    if selection is not None and selection in offered:
        return parts_of(selection)
    # With nothing to draft for, they are what was asked for, or a model that is merely named so.
    files = list(filter(is_model, offered)) or list(filter(_has_weights, offered))
    models = {_PART.sub("", file).removesuffix(".gguf"): file for file in sorted(files)}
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
