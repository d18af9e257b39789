"""The sequences that wait for a place in the batch: a line for each client."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Generic

from qiln.engine.sequence import T

# How far a step looks for a short request, so that a long queue does not slow it.
_CLIENTS_SEEN = 64
_SEEN_OF_EACH = 8


class Waiting(Generic[T]):
    def __init__(self) -> None:
        self._lines: OrderedDict[object, OrderedDict[T, None]] = OrderedDict()

    def add(self, seq: T, first: bool = False) -> None:
        line = self._lines.setdefault(seq.client, OrderedDict())
        line[seq] = None
        if first:
            line.move_to_end(seq, last=False)
            self._lines.move_to_end(seq.client, last=False)

    def remove(self, seq: T) -> None:
        """The rest of its line goes to the back, so clients take turns."""
        line = self._lines.pop(seq.client)
        del line[seq]
        if line:
            self._lines[seq.client] = line

    def next_up(self, shares: Mapping[object, int]) -> T:
        """The first of the client that has the fewest running, given how many each has."""
        # One more client than are running is sure to include one that has none.
        client = min(islice(self._lines, len(shares) + 1), key=lambda each: shares.get(each, 0))
        return next(iter(self._lines[client]))

    def near_front(self) -> Iterator[T]:
        for line in islice(self._lines.values(), _CLIENTS_SEEN):
            yield from islice(line, _SEEN_OF_EACH)

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __contains__(self, seq: T) -> bool:
        return seq in self._lines.get(seq.client, ())

    def __iter__(self) -> Iterator[T]:
        return (seq for line in self._lines.values() for seq in line)
