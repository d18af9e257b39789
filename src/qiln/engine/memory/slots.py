"""Numbered pieces of the runner's memory. Those that are kept after use are the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator


class Slots:
    """Memory is touched on a slot's first use, so slots that were used before go out first.

    A new slot is touched, rather than a cached one evicted, only while fewer than `keep` cached
    slots lie idle.
    """

    def __init__(self, count: int, keep: int = 0) -> None:
        self.count = count
        self.keep = keep
        self.touched = 0  # slots 0 to touched - 1 have been handed out before
        self.on_evict: Callable[[int], object] = int
        # Each cached slot has a stamp, which goes before the slot is written again. So a thread
        # that sees the same stamp after reading the slot knows that it read what was cached.
        self.stamps: dict[int, object] = {}
        self._users: dict[int, int] = {}
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._slot_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._users)

    def take(self) -> int:
        if not self._blank and (self.touched == self.count or len(self._idle) > self.keep):
            self._evict(next(iter(self._idle)))
        if self._blank:
            slot = self._blank.pop()
        else:
            slot = self.touched
            self.touched += 1
        self._users[slot] = 1
        return slot

    def share(self, slot: int) -> int:
        self._idle.pop(slot, None)
        self._users[slot] = self._users.get(slot, 0) + 1
        return slot

    def drop(self, slot: int) -> None:
        if self._users[slot] > 1:
            self._users[slot] -= 1
            return
        del self._users[slot]
        if slot in self._key_of:
            self._idle[slot] = None
        else:
            self._blank.append(slot)

    def publish(self, key: Hashable, slot: int) -> int:
        """Caches a slot that is in use, or swaps it for an equal one that is cached."""
        known = self._slot_of.setdefault(key, slot)
        if known != slot:
            self.share(known)
            self.drop(slot)
        elif slot not in self._key_of:
            self._key_of[slot], self.stamps[slot] = key, object()
        return known

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slot_of

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._slot_of)

    def __getitem__(self, key: Hashable) -> int:
        return self._slot_of[key]

    def get(self, key: Hashable) -> int | None:
        return self._slot_of.get(key)

    def is_cached(self, slot: int) -> bool:
        return slot in self._key_of

    def count_idle(self, slots: Iterable[int]) -> int:
        return sum(slot in self._idle for slot in slots)

    def forget(self, key: Hashable) -> None:
        """Does nothing to a slot that is in use."""
        if key in self._slot_of and self._slot_of[key] in self._idle:
            self._evict(self._slot_of[key])

    def forget_idle(self) -> None:
        while self._idle:
            self._evict(next(iter(self._idle)))

    def audit(self, holders: Iterable[Iterable[int]]) -> None:
        """Checks the counts of users against every list of slots that is in use."""
        assert Counter(slot for slots in holders for slot in slots) == self._users
        assert sorted([*self._users, *self._blank, *self._idle]) == list(range(self.touched))
        assert self.touched <= self.count
        assert self._key_of == {slot: key for key, slot in self._slot_of.items()}
        assert self._idle.keys() <= self._key_of.keys() == self.stamps.keys()
        assert self._key_of.keys().isdisjoint(self._blank)
        assert all(users == 1 or slot in self._key_of for slot, users in self._users.items())

    def _evict(self, slot: int) -> None:
        del self._idle[slot], self.stamps[slot], self._slot_of[self._key_of.pop(slot)]
        self._blank.append(slot)
        self.on_evict(slot)
