"""The sequences that wait for a place in the batch: a line for each client of each tenant."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Generic

from qiln.engine.sequence import SequenceState, T

# How far a step looks for a short request, so that a long queue does not slow it.
_CLIENTS_SEEN = 64
_SEEN_OF_EACH = 8


class Shares:
    """How many sequences each tenant, and each client, has running."""

    def __init__(self, running: Sequence[SequenceState] = ()) -> None:
        self.tenants = Counter(seq.tenant for seq in running)
        self.clients = Counter(seq.client for seq in running)


class Waiting(Generic[T]):
    def __init__(self) -> None:
        self._tenants: OrderedDict[str, OrderedDict[object, OrderedDict[T, None]]] = OrderedDict()

    def add(self, seq: T, first: bool = False) -> None:
        lines = self._tenants.setdefault(seq.tenant, OrderedDict())
        line = lines.setdefault(seq.client, OrderedDict())
        line[seq] = None
        if first:
            line.move_to_end(seq, last=False)
            lines.move_to_end(seq.client, last=False)
            self._tenants.move_to_end(seq.tenant, last=False)

    def remove(self, seq: T) -> None:
        """The rest of its line, and of its tenant's, go to the back, so that all take turns."""
        lines = self._tenants.pop(seq.tenant)
        line = lines.pop(seq.client)
        del line[seq]
        if line:
            lines[seq.client] = line
        if lines:
            self._tenants[seq.tenant] = lines

    def next_up(self, shares: Shares) -> T:
        """The first of the client that has the fewest running, of the tenant that has."""
        lines = self._tenants[_with_fewest(self._tenants, shares.tenants)]
        return next(iter(lines[_with_fewest(lines, shares.clients)]))

    def near_front(self) -> Iterator[T]:
        for lines in islice(self._tenants.values(), _CLIENTS_SEEN):
            for line in islice(lines.values(), _CLIENTS_SEEN // len(self._tenants) or 1):
                yield from islice(line, _SEEN_OF_EACH)

    def __bool__(self) -> bool:
        return bool(self._tenants)

    def __contains__(self, seq: T) -> bool:
        lines = self._tenants.get(seq.tenant)
        return lines is not None and seq in lines.get(seq.client, ())

    def __iter__(self) -> Iterator[T]:
        return (seq for lines in self._tenants.values() for line in lines.values() for seq in line)


def _with_fewest(waiting: Iterable[Any], running: Mapping[Any, int]) -> Any:
    # One more than are running is sure to include one that has none.
    return min(islice(waiting, len(running) + 1), key=running.__getitem__)
