"""The results that runs have saved for one output, and which of them each row has.

A result's address says which file holds it, and where. A row costs 16 bytes of memory.
"""

import sqlite3
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qiln.batch.entry import Item
from qiln.batch.index import Index
from qiln.batch.keys import Key, Keys
from qiln.batch.record_file import RecordFile
from qiln.batch.records import Outcome, json_line, labels, parse_record, record
from qiln.errors import StorageError
from qiln.progress import notice
from qiln.store.migrations import results_2

Items = Callable[[], Iterator[Item]]  # reads the input from its start
Joined = Callable[[], Iterator[tuple[Item, dict[str, Any]]]]  # likewise, with each one's record

NONE = -1  # the address of a row that has no result
_FILES = 4  # the most that addresses tell apart


@dataclass(frozen=True)
class Started:
    place: int
    key: Key

    def line(self, item: Item, outcome: Outcome) -> bytes:
        return json_line({**record(item, outcome), "request": str(self.key)})


class SavedResults:
    def __init__(self, output: Path, old_keys: Path, opened: ExitStack) -> None:
        self.addresses = array("q")  # of each row's result, by its place
        self.found = 0  # results
        self.answered = self.in_place = 0  # rows that have one; that have the expected one
        self._marks = array("Q")
        self._output, self._opened = output, opened
        self._files: list[RecordFile] = []
        self._index = opened.enter_context(closing(Index()))
        self._old = results_2.OldResults(old_keys)

    def open(self, path: Path) -> RecordFile:
        try:
            self._files.append(self._opened.enter_context(closing(RecordFile(path))))
        except BlockingIOError:
            raise StorageError(f"another run is writing {self._output}; wait for it") from None
        return self._files[-1]

    def address(self, file: RecordFile, offset: int) -> int:
        return offset * _FILES + self._files.index(file)

    def is_in(self, file: RecordFile, address: int) -> bool:
        return self._files[address % _FILES] is file

    def read(self, address: int) -> bytes:
        return self._files[address % _FILES].read(address // _FILES)

    def add(self, address: int, fields: dict[str, Any]) -> None:
        """A failure is passed over, so that its row is tried again."""
        if "error" in fields or not isinstance(request := fields.get("request"), str):
            return
        self.found += 1
        if results_2.is_old(request):
            self._old.add(address, fields.get("line"), request)
        else:
            self._index.add(address, Key.parse(request))

    def add_all(self, file: RecordFile) -> None:
        for offset, line in file.lines():
            self.add(self.address(file, offset), parse_record(line))

    def choose_keys(self, items: Items, choices: Sequence[Keys]) -> None:
        """The first, unless the results were saved under one of the others."""
        keys = {each.settings: each for each in choices}

        def request(settings: str, item: Item, sample: str) -> str:
            return str(keys[settings].of(item, sample))

        for address, text in self._old.current_requests(items, list(keys), request):
            self._index.add(address, Key.parse(text))
        self.keys = next((each for each in choices if each.run in self._index.runs), choices[0])

    def match(self, items: Items, expected: Callable[[int, Item], int] | None = None) -> None:
        """`expected` gives the address at which a row's result is, if nothing has moved."""
        for place, item in enumerate(items()):
            key, address = self.keys.of(item), expected(place, item) if expected else NONE
            if address == NONE or not self._index.take(address, key):
                self._index.want(place, key)
                address = NONE
            self.in_place += address != NONE
            self.addresses.append(address)
            self._marks.append(self.keys.mark(item))
        for place, address in self._index.matches():
            self.addresses[place] = address
        self.answered = len(self.addresses) - self.addresses.count(NONE)

    @property
    def are_foreign(self) -> bool:
        """Whether they are all of another command, whose output must not be replaced."""
        return self.found > 0 and not self.answered and self.keys.run not in self._index.runs

    def spare(self) -> Iterator[int]:
        """Those that no row of this input has."""
        if self.found:
            yield from self._index.spare()
            yield from self._old.unknown()

    def tell_of_spare(self) -> None:
        if count := sum(1 for _ in self.spare()):
            notice(f"{count} saved results belong to no row now; they are kept for a later run")

    def rows(self, items: Iterator[Item]) -> Iterator[tuple[int, Item, int]]:
        """Each with its place and its result's address. The first reading may add rows."""
        known, place = len(self._marks), -1
        for place, item in enumerate(items):
            if not known:
                self.addresses.append(NONE)
                self._marks.append(self.keys.mark(item))
            elif place >= known or self._marks[place] != self.keys.mark(item):
                raise self._input_changed()
            yield place, item, self.addresses[place]
        if place + 1 < known:
            raise self._input_changed()

    def joined(self, items: Items) -> Iterator[tuple[Item, dict[str, Any]]]:
        """Call it once every row has its outcome."""
        for _, item, address in self.rows(items()):
            if address == NONE:
                raise self._input_changed()
            yield item, self.record_for(item, address)

    def record_for(self, item: Item, address: int) -> dict[str, Any]:
        saved = parse_record(self.read(address))
        saved.pop("replaces", None)
        fields = labels(item) | {name: saved[name] for name in saved if name not in ("line", "id")}
        if results_2.is_old(saved["request"]) and fields != saved:
            fields["request"] = str(self.keys.of(item, saved["request"]))
        return fields

    def _input_changed(self) -> StorageError:
        return StorageError(
            f"the input changed during the run, so {self._output} is not finished; run again"
        )


@contextmanager
def storage_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot write {output}: {error.strerror or error}; mend that and run again to carry on"
        ) from error
    except sqlite3.Error as error:
        raise StorageError(
            f"cannot index the results of {output}: {error}; make room in TMPDIR and run again"
        ) from error
