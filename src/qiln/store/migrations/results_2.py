"""Finds the rows of results of formats 1 and 2, whose digests covered their row's number and id.

The records are not rewritten. Once a digest's row is known, a hidden file lists the `request` that
it would have today, so that the row can move from then on.
"""

import os
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

EARLY = "early"  # the suffix of a journal's file of results that had not had their turn

# Format 1's settings are in a digest even at their defaults. Format 2's are there if they are set.
_FIRST_SETTINGS = frozenset({
    "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "stop_token_ids",
    "ignore_eos", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias",
    "logprobs", "top_logprobs", "prompt_logprobs", "json_schema", "regex",
})  # fmt: skip
_DIGEST = re.compile("[0-9a-f]{16}")
# A row that has moved is found by trying the numbers that it may have had: this many for all the
# rows together, which is every number for 2,000 rows, and for each row at least the next few.
_TRIES, _FEWEST_TRIES = 4_000_000, 16
_FOUND = -1

Items = Callable[[], Iterable[Any]]


def is_old(request: str) -> bool:
    return "." not in request


class OldResults:
    """An address is whatever the caller finds a record by."""

    def __init__(self, known: Path) -> None:
        self._known = known
        self._addresses, self._lines, self._digests = array("q"), array("q"), array("Q")

    def add(self, address: int, line: Any, request: str) -> None:
        is_sound = isinstance(line, int) and 0 <= line < 2**63 and _DIGEST.fullmatch(request)
        self._addresses.append(address)
        self._lines.append(line if is_sound else 0)
        self._digests.append(int(request, 16) if is_sound else 0)

    def unknown(self) -> Iterator[int]:
        return (address for address in self._addresses if address != _FOUND)

    def current_requests(
        self, items: Items, settings: Sequence[str], request: Callable[[str, Any, str], str]
    ) -> Iterator[tuple[int, str]]:
        """Each result's address, with what `request` makes of its settings, item and digest."""
        if not self._addresses:
            return
        yield from self._listed()
        for moved in (False, True):
            for each in settings:
                self._sort_by(self._lines)
                if not self._addresses:
                    return
                with open(self._known, "a") as known:
                    print(file=known)  # a kill may have cut the last line off
                    for place, item in self._search(items, each, moved):
                        digest = f"{self._digests[place]:016x}"
                        print(digest, text := request(each, item, digest), ";", file=known)
                        yield self._addresses[place], text
                        self._addresses[place], settings = _FOUND, [each]
                    known.flush()
                    os.fsync(known.fileno())
                if len(settings) == 1:
                    break

    def _listed(self) -> Iterator[tuple[int, str]]:
        self._sort_by(self._digests)
        with suppress(FileNotFoundError), open(self._known, errors="replace") as known:
            for words in map(str.split, known):
                if len(words) == 3 and _DIGEST.fullmatch(words[0]):
                    place = bisect_left(self._digests, digest := int(words[0], 16))
                    while place < len(self._digests) and self._digests[place] == digest:
                        if self._addresses[place] != _FOUND:
                            yield self._addresses[place], words[1]
                        self._addresses[place], place = _FOUND, place + 1

    def _search(self, items: Items, settings: str, moved: bool) -> Iterator[tuple[int, Any]]:
        lines, count, following = self._lines, len(self._lines), 0
        rows = sum(1 for _ in items()) if moved else 0
        tries = min(count, max(_TRIES // rows, _FEWEST_TRIES)) if rows else 0
        for item in (item for item in items() if hasattr(item, "prompt")):
            before, after = f"({settings!a}, Entry(line=".encode(), _after_the_line(item)
            for guess in chain(
                [bisect_left(lines, item.line)], range(following, following + tries)
            ):
                place = guess % count
                digest = xxh3_64_intdigest(b"%s%d%s" % (before, lines[place], after))
                if digest == self._digests[place] and self._addresses[place] != _FOUND:
                    yield place, item
                    following = place + 1
                    break

    def _sort_by(self, column: "array[int]") -> None:
        """Also drops those that have been found."""
        order = np.argsort(column, kind="stable")
        order = order[np.asarray(self._addresses)[order] != _FOUND]
        self._addresses, self._lines, self._digests = (
            array(each.typecode, np.asarray(each)[order].tobytes())
            for each in (self._addresses, self._lines, self._digests)
        )


def _after_the_line(entry: Any) -> bytes:
    sampling = entry.sampling
    if entry.cells is not None and sampling.json_schema is not None:
        sampling = replace(sampling, max_tokens=None)
    settings = ", ".join(
        f"{field.name}={held!a}"
        for field in fields(sampling)
        if (held := getattr(sampling, field.name)) != field.default or field.name in _FIRST_SETTINGS
    )
    chat = f", chat={entry.chat!a}" if entry.chat else ""
    return (
        f", prompt={entry.prompt!a}, sampling=Sampling({settings}), adapter={entry.adapter!a}, "
        f"raw={entry.raw}, id={entry.id!a}{chat}))"
    ).encode()
