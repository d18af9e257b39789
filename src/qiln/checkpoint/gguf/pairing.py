"""Which mmproj file goes with a GGUF model, by names alone. A warm start needs no more."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from qiln.checkpoint.gguf.choosing import is_draft, is_model

# Qiln rounds the tower itself, so the file that is nearest to the original is the best.
_BEST_FIRST = ("bf16", "f16", "f32", "q8_0")
_TYPE = re.compile(
    r"(?<![a-z\d])(b?fp?(16|32)|[it]?q\d(_([01k]|nl|x{0,2}[sml]|\d))*|(mx|nv)fp4(_moe)?)(?![a-z\d])"
)
_NO_NAME = re.compile(r"mmproj|(-\d{5}-of-\d{5})?\.gguf$")
_FILLERS = ("ggml", "gguf", "model", "ud", "i1", "imatrix")


@dataclass(frozen=True)
class Pairing:
    file: str
    certain: bool  # if not, the two headers must give the same name


def mmproj_for(model: str, offered: Collection[str], *, published: bool) -> Pairing | None:
    """`published`: the files are a repository's, which somebody put together on purpose."""
    if is_draft(model) and any(map(is_model, offered)):  # a draft head sees no pictures
        return None
    place, own = PurePosixPath(model).parent, name_words(model)
    beside = [file for file in offered if PurePosixPath(file).parent == place]
    files = beside if any(map(_is_mmproj, beside)) else offered
    towers = {file: name_words(file) for file in files if _is_mmproj(file) and file != model}
    if not towers:
        return None
    name = "".join(own)
    others = {"".join(name_words(file)) for file in files if is_model(file)} - {name}
    free = {file: words for file, words in towers.items() if "".join(words) not in others - {""}}
    same = [file for file, words in free.items() if name and "".join(words) == name]
    vague = [file for file, words in free.items() if set(words) <= set(own)]
    if not (fitting := same or vague or ([] if others else list(free))):
        return None
    one_tower = len({"".join(free[file]) for file in fitting}) == 1
    certain = bool(same) or (not others and one_tower and (bool(vague) or published))
    return Pairing(min(fitting, key=_rank), certain)


def name_words(file: str) -> list[str]:
    """What is left of a file's name without its type of weights."""
    name = _TYPE.sub("-", _NO_NAME.sub("-", PurePosixPath(file).name.lower()))
    return [word for word in re.findall(r"[^\W_]+", name) if word not in _FILLERS]


def _is_mmproj(file: str) -> bool:
    name = PurePosixPath(file).name
    return name.endswith(".gguf") and "mmproj" in name.lower() and not name.startswith(".")


def _rank(file: str) -> tuple[int, str]:
    found = _TYPE.finditer(PurePosixPath(file).name.lower())
    kinds = {each[0].replace("fp", "f") for each in found}
    places = (place for place, kind in enumerate(_BEST_FIRST) if kind in kinds)
    return min(places, default=len(_BEST_FIRST)), file
