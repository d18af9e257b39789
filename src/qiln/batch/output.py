"""What every output does: it finds the rows that have no result yet, and saves theirs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from qiln.batch.entry import Item
from qiln.batch.keys import Keys
from qiln.batch.paths import beside
from qiln.batch.record_file import RecordFile
from qiln.batch.records import Outcome, parse_record
from qiln.batch.saved import NONE, Items, SavedResults, Started, storage_errors
from qiln.errors import QilnError, StorageError


class Output(ABC):
    """New results go to a hidden journal as they come, and `finish` writes the output from it."""

    _journal: RecordFile

    def __init__(self, path: str) -> None:
        self._path = Path(path).resolve()
        if self._path.exists() and not self._path.is_file():
            raise StorageError(f"{path} is not a regular file; use --json and a pipe instead")
        self._started: dict[int, Started] = {}  # by line; filled by the thread that reads ahead
        self._failures: RecordFile | None = None
        self._old_keys = beside(self._path, "keys")
        self._opened = ExitStack()
        try:
            with storage_errors(self._path):
                self.saved = SavedResults(self._path, self._old_keys, self._opened)
                self._open()
        except BaseException:
            self._opened.close()
            raise

    @property
    @abstractmethod
    def is_begun(self) -> bool:
        """If so, the input is read more than once."""

    def remaining(self, items: Items, keys: Sequence[Keys]) -> Iterator[Item]:
        """`keys` are as for `SavedResults.choose_keys`."""
        self._items = items
        with storage_errors(self._path):
            self._find_saved(keys)
        if self.saved.are_foreign:
            raise StorageError(
                f"what was saved for {self._path} is not a result of these prompts and settings; "
                f"choose another --output, or remove {self._to_remove()} to start again"
            )
        with storage_errors(self._path):
            self.saved.tell_of_spare()
        return self._to_run()

    def save_early(self, item: Item, outcome: Outcome) -> None:
        """For an outcome that is ready before an earlier one. It still goes to `write`."""
        with storage_errors(self._path):
            self._save(self._started[item.line], item, outcome)

    def write(self, item: Item, outcome: Outcome) -> None:
        """Takes the outcomes of the remaining items, in their order."""
        with storage_errors(self._path):
            self._save(self._started.pop(item.line), item, outcome)

    @abstractmethod
    def finish(self) -> None:
        """Call it once every item has its outcome."""

    def close(self) -> None:
        with storage_errors(self._path):
            self._opened.close()

    @abstractmethod
    def _open(self) -> None:
        """Takes the lock."""

    @abstractmethod
    def _find_saved(self, keys: Sequence[Keys]) -> None: ...

    def _to_remove(self) -> str:
        return "that file"

    def _open_journal(self, suffix: str) -> None:
        self._journal = self.saved.open(beside(self._path, suffix))
        self._opened.callback(self._journal.remove_if_empty)

    def _add_journal(self, early: Path) -> None:
        """Results that a killed run had finished before their turn join it."""
        self.saved.add_all(self._journal)
        if early.exists():
            with open(early, "rb") as file:
                for line in file:
                    if fields := parse_record(line):
                        address = self.saved.address(self._journal, self._journal.append(line))
                        self.saved.add(address, fields)
            self._journal.sync()
            early.unlink()

    def _to_run(self) -> Iterator[Item]:
        for place, item, address in self.saved.rows(self._items()):
            if address == NONE:
                self._started[item.line] = Started(place, self.saved.keys.of(item))
                yield item
            else:
                self._passed(place, item, address)

    def _passed(self, place: int, item: Item, address: int) -> None:  # noqa: B027
        """For a row that has its result already."""

    def _save(self, started: Started, item: Item, outcome: Outcome) -> None:
        if self.saved.addresses[started.place] == NONE:
            file = self._file_of_failures() if isinstance(outcome, QilnError) else self._journal
            offset = file.append(started.line(item, outcome))
            self.saved.addresses[started.place] = self.saved.address(file, offset)

    def _file_of_failures(self) -> RecordFile:
        """The next run tries them again, so they would only fill the journal."""
        if self._failures is None:
            self._failures = self.saved.open(beside(self._path, "failed"))
            self._opened.callback(self._failures.path.unlink, missing_ok=True)
            self._failures.clear()
        return self._failures
