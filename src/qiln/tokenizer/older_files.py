"""Reads merges.txt and vocab.txt, which are still valid when they have been cut short."""

from pathlib import Path

from tokenizers import models

from qiln.checkpoint.files import read_json, read_text
from qiln.checkpoint.layout import CONFIG
from qiln.errors import CheckpointError

_MOST_UNMERGED = 0.01  # of a vocabulary, which may have had tokens put in by hand
_MOST_UNNAMED = 0.1  # of an embedding, which may have spare rows
_PADDING = 128  # the most rows that only round an embedding's size up


def read_merged(folder: Path) -> models.BPE:
    vocabulary, text = read_json(folder / "vocab.json"), read_text(folder / "merges.txt")
    lines = text.split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    made = set(map("".join, pairs))
    unmerged = sum(
        any(token[:cut] in vocabulary and token[cut:] in vocabulary for cut in range(1, len(token)))
        for token in vocabulary
        if token not in made and len(token) < 100
    )
    if unmerged > (_MOST_UNMERGED * len(vocabulary) if pairs and text.endswith("\n") else 0):
        raise _cut_short(folder / "merges.txt", f"no merge for {unmerged} tokens of vocab.json")
    return models.BPE(vocabulary, [(left, right) for left, right in pairs])


def read_word_pieces(folder: Path, added: int) -> dict[str, int]:
    """The model also has rows for the `added` tokens, which other files declare."""
    text = read_text(folder / "vocab.txt")
    pieces = text.removesuffix("\n").split("\n")
    rows = read_json(folder / CONFIG, optional=True).get("vocab_size")
    if isinstance(rows, int):
        spare = _MOST_UNNAMED * rows
        if rows - len(pieces) - added > (spare if text.endswith("\n") else min(spare, _PADDING)):
            raise _cut_short(folder / "vocab.txt", f"only {len(pieces)} of {rows} tokens")
    return {piece: index for index, piece in enumerate(pieces)}


def _cut_short(path: Path, what: str) -> CheckpointError:
    return CheckpointError(f"{path} is cut short: it has {what}; fetch it again")
