"""The tokens that compiling runs: from Qiln's own text, from the user's, or from no text."""

import hashlib
from importlib.resources import files
from itertools import cycle
from pathlib import Path

from qiln.errors import OptionError
from qiln.info import ModelInfo
from qiln.tokenizer.opening import opening_ids, with_opening
from qiln.tokenizer.tokenizer import Tokenizer

COUNT = 8  # each begins a sequence, whose first position has by far the largest activations
LENGTH = 64
HELD_OUT_COUNT, HELD_OUT_LENGTH = 3, 64  # more would add over a quarter to a compile
# An embedder or classifier also gets these spans of each passage (a start and a size) as whole
# texts, since a query of a word or two is mostly special tokens.
_SHORT = (5, 0), (10, 1), (20, 1), (30, 2), (40, 3), (50, 5)
# And one text that says a few of its words over and over. The weights' errors are then the same in
# every token, so they add up in the text's vector, where in prose they average out.
_REPEATED_FROM, _REPEATED_SIZES = 7, (1, 2, 3, 4, 2, 3, 4, 5)
_TOPICS = "travel", "money", "sport", "school"
FEWEST_TOKENS = 256  # in a user's text
LARGEST_FILE = 2**26
_LONGEST_TOKEN = 32  # characters, near enough: no more of a long text than this is tokenised


def read_calibration(path: str) -> tuple[str, str]:
    """The file's text, and its digest."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise OptionError(f"the calibration file {path} is over 64 MiB; a few pages are enough")
        return data.decode("utf-8-sig"), hashlib.sha256(data).hexdigest()
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise OptionError(
            f"the calibration file {path} cannot be read ({reason}); name a text file"
        ) from error


def passages(info: ModelInfo, tokenizer: Tokenizer | None, text: str | None) -> list[list[int]]:
    if tokenizer is None and text is not None:
        raise OptionError(f"{info.name} has no tokenizer to read calibration with; leave it out")
    if tokenizer is None:
        found = _scattered(0, COUNT, LENGTH)
    elif text is None:
        found = [_with_turns(tokenizer, part, info.stop_ids) for part in builtin_passages()]
    else:
        found = [tokenizer.encode(part) for part in _spread_over(text)]
        if (total := sum(map(len, found))) < FEWEST_TOKENS:
            raise OptionError(
                f"the calibration text has {total} tokens; give at least {FEWEST_TOKENS}"
            )
    return _fitted(info, tokenizer, found, LENGTH)


def held_out(info: ModelInfo, tokenizer: Tokenizer | None) -> list[list[int]]:
    """Passages that share nothing with those of calibration."""
    if tokenizer is None:
        found = _scattered(COUNT * LENGTH, HELD_OUT_COUNT, HELD_OUT_LENGTH)
    elif info.pooling.entailment is not None:
        return _claims(info, tokenizer)
    else:
        found = [tokenizer.encode(part) for part in builtin_passages("held_out.txt")]
    return _fitted(info, tokenizer, found, HELD_OUT_LENGTH)


def _claims(info: ModelInfo, tokenizer: Tokenizer) -> list[list[int]]:
    """Pairs, as zero-shot labels make them. An entailment model errs far less on single texts."""
    sentences = builtin_passages("held_out.txt")[0].split(". ")
    pairs = [(each, f"This example is {topic}.") for each in sentences for topic in _TOPICS]
    length = min(HELD_OUT_LENGTH, info.max_context or HELD_OUT_LENGTH)
    found = (each.ids for each in tokenizer.backend.encode_batch_fast(pairs))
    return [[token % info.vocab_size for token in _cut(ids, length)] for ids in found]


def _scattered(start: int, count: int, length: int) -> list[list[int]]:
    ids = [(n * n * 2654435761 + n * 40503) >> 8 for n in range(start, start + count * length)]
    return [ids[first::count] for first in range(count)]


def _fitted(
    info: ModelInfo, tokenizer: Tokenizer | None, found: list[list[int]], length: int
) -> list[list[int]]:
    if tokenizer is not None and info.generates:
        opening = opening_ids(tokenizer)
        found = [with_opening(opening, ids) for ids in found]
    length = min(length, info.max_context or length)
    cut = [_cut(ids, length) for ids in found if ids]
    if not info.generates:
        short = [[ids[0], *ids[at : at + n], ids[-1]][:length] for ids in cut for at, n in _SHORT]
        cut += short + [_repeating(ids, n, length) for ids, n in zip(cut, cycle(_REPEATED_SIZES))]
    if info.pooling.padded_to and tokenizer is not None and tokenizer.pad_id is not None:
        cut = [ids + [tokenizer.pad_id] * (info.pooling.padded_to - len(ids)) for ids in cut]
    return [[token % info.vocab_size for token in ids] for ids in cut]


def _cut(ids: list[int], length: int) -> list[int]:
    """The last token stays, because an encoder's is special."""
    return ids[:-1][: length - 1] + ids[-1:]


def _repeating(ids: list[int], size: int, length: int) -> list[int]:
    words = ids[_REPEATED_FROM : _REPEATED_FROM + size]
    return _cut([ids[0], *words * length, ids[-1]], length)


def builtin_passages(name: str = "calibration.txt") -> list[str]:
    text = files("qiln.targets.cpu.compile").joinpath(name).read_text(encoding="utf-8")
    return text.split("=====\n")


def _with_turns(tokenizer: Tokenizer, text: str, stop_ids: tuple[int, ...]) -> list[int]:
    """A chat template may print today's date, so turns end in a stop token and nothing more."""
    first, *turns = text.split("=turn=")
    ids = tokenizer.encode(first)
    for index, turn in enumerate(turns):
        ids += [stop_ids[index % len(stop_ids)]] if stop_ids else []
        ids += tokenizer.encode(turn, add_special=False)
    return ids


def _spread_over(text: str) -> list[str]:
    step = max(1, -(-len(text) // COUNT))
    size = min(step, LENGTH * _LONGEST_TOKEN)
    return [text[start : start + size] for start in range(0, len(text), step)]
