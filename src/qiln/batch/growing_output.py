"""An output of JSON Lines that holds the results themselves, and grows as they come.

The result of a line that is tried again is appended too, and says which record it `replaces`; when
the run ends it is moved there. If lines have moved, the file stays as it is until the run ends, and
is then written anew. Between runs, the journal holds the results that no line has.
"""

from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from qiln.batch.early import EarlyResults
from qiln.batch.entry import Item
from qiln.batch.keys import Keys
from qiln.batch.output import Output
from qiln.batch.paths import beside
from qiln.batch.records import Outcome, json_line, labels, parse_record
from qiln.batch.saved import NONE, storage_errors
from qiln.errors import QilnError, StorageError
from qiln.progress import notice

_REPLACES = b', "replaces": '  # the last field; inside a JSON text its quotes would be escaped
_MOST_RECOVERED = 20_000  # results that wait in memory to be copied to the output in their turn


class GrowingOutput(Output):
    @property
    def is_begun(self) -> bool:
        return self._file.size > 0 or self._journal.size > 0 or self._early.path.exists()

    def save_early(self, item: Item, outcome: Outcome) -> None:
        if not self._grows:
            super().save_early(item, outcome)
        elif not isinstance(outcome, QilnError):
            self._early.add(item.line, self._started[item.line].line(item, outcome))

    def write(self, item: Item, outcome: Outcome) -> None:
        if not self._grows:
            return super().write(item, outcome)
        started = self._started.pop(item.line)
        with storage_errors(self._path):
            self._append_recovered(started.place)
            self._append(started.place, started.line(item, outcome))
        self._early.forget(item.line)

    def finish(self) -> None:
        saved, journal = self.saved, self._journal
        with storage_errors(self._path):
            if self._grows:
                self._file.drop_cut_line()
                self._append_recovered(len(saved.addresses))
                self._file.sync()
            else:
                # First the journal takes what the output is about to lose.
                for address in saved.spare():
                    if saved.is_in(self._file, address):
                        journal.append(_without_place(saved.read(address)))
                journal.sync()
                self._file.replace(json_line(fields) for _, fields in saved.joined(self._items))
            with suppress(OSError):  # it only saves space
                if journal.size:
                    journal.replace(_without_place(saved.read(each)) for each in saved.spare())

    def close(self) -> None:
        try:
            if self._grows and self._has_replacements:
                lines = (_without_place(self._file.read(each)) for each in self._latest)
                self._file.replace(lines, room=self._file.size)
        except OSError as error:
            notice(
                f"cannot put {self._path} in order ({error.strerror}): the results of retried "
                'lines are at its end, with "replaces"; a run with room for a copy will move them'
            )
        finally:
            super().close()

    def _open(self) -> None:
        self._latest = array("q")  # the offset of the last record for each place
        self._has_failed = bytearray()  # whether that was a failure when the run began
        self._recovered: deque[tuple[int, Item, int]] = deque()
        self._grows = self._has_replacements = False
        existed = self._path.exists()
        self._file = self.saved.open(self._path)
        self._open_journal("spare")
        self._early = EarlyResults(beside(self._path, "early"))
        if not existed:  # removing the output means starting again
            self._journal.clear()
            self._early.path.unlink(missing_ok=True)
            self._old_keys.unlink(missing_ok=True)

    def _find_saved(self, keys: Sequence[Keys]) -> None:
        saved, is_begun = self.saved, self.is_begun
        self._add_own_records()
        self._add_journal(self._early.path)
        saved.choose_keys(self._items, keys)
        if is_begun:
            saved.match(self._items, self._standing)
        self._grows = (
            len(self._latest) <= len(saved.addresses)
            and saved.in_place == self._has_failed.count(False)
            and saved.answered - saved.in_place <= _MOST_RECOVERED
        )

    def _add_own_records(self) -> None:
        for number, (offset, line) in enumerate(self._file.lines(), 1):
            fields, end = parse_record(line), len(self._latest) + 1
            replaced = fields.get("replaces", end)
            is_sound = isinstance(replaced, int) and 1 <= replaced <= end
            if not (is_sound and isinstance(fields.get("request"), str)):
                raise StorageError(
                    f"line {number} of {self._path} is not a result that Qiln wrote; "
                    "choose another --output, or remove that file to start again"
                )
            self._has_replacements |= "replaces" in fields
            self._latest[replaced - 1 : replaced] = array("q", [offset])
            self._has_failed[replaced - 1 : replaced] = ["error" in fields]
            self.saved.add(self.saved.address(self._file, offset), fields)

    def _standing(self, place: int, item: Item) -> int:
        """The address of the record in that place, if it has the item's line and id."""
        if place < len(self._latest):
            line, start = self._file.read(self._latest[place]), json_line(labels(item))[:-2] + b", "
            if line.startswith(start) and not line.startswith(b'"id": ', len(start)):
                return self.saved.address(self._file, self._latest[place])
        return NONE

    def _passed(self, place: int, item: Item, address: int) -> None:
        if self._grows and (place >= len(self._has_failed) or self._has_failed[place]):
            self._recovered.append((place, item, address))

    def _append_recovered(self, before: int) -> None:
        while self._recovered and self._recovered[0][0] < before:
            place, item, address = self._recovered.popleft()
            self._append(place, json_line(self.saved.record_for(item, address)))

    def _append(self, place: int, line: bytes) -> None:
        if place == len(self._latest):
            self._latest.append(self._file.append(line))
        elif line != _without_place(self._file.read(self._latest[place])):
            line = b"%s%s%d}\n" % (line.removesuffix(b"}\n"), _REPLACES, place + 1)
            self._latest[place], self._has_replacements = self._file.append(line), True


def _without_place(line: bytes) -> bytes:
    return line.rpartition(_REPLACES)[0] + b"}\n" if _REPLACES in line[-40:] else line
