"""KV pages, and the prefix cache, which is the pages that are kept after use."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

# What a full page follows (a page, or the adapter's digest for a first page), and its tokens.
# A page can stand for its whole prefix because it is never evicted before those that follow it.
_Key = tuple[int | str, tuple[int, ...]]


class PagePool:
    """Memory is touched on a page's first use, so pages that were used before go out first.

    A new page is touched, rather than a cached one evicted, only while fewer than `keep` cached
    pages lie idle.
    """

    def __init__(self, count: int, size: int, keep: int = 0) -> None:
        self.count = count
        self.size = size
        self.touched = 0  # pages 0 to touched - 1 have been handed out before
        self._keep = keep
        self._users: dict[int, int] = {}
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._page_of: dict[_Key, int] = {}
        self._key_of: dict[int, _Key] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._users)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extends `pages` to hold that many tokens, or else leaves it as it is."""
        missing = self.pages_for(tokens) - len(pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            pages.append(self._take())
        return True

    def release(self, pages: list[int]) -> None:
        """Gives a sequence's pages back, last first, and empties the list."""
        while pages:
            self._drop(pages.pop())

    def find(self, salt: str, tokens: Sequence[int], limit: int) -> list[int]:
        """The cached pages that hold the longest prefix of `tokens[:limit]`."""
        pages: list[int] = []
        for index in range(limit // self.size):
            page = self._page_of.get(self._key(salt, tokens, pages, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def publish(self, salt: str, tokens: Sequence[int], pages: list[int], index: int) -> None:
        """Caches the full page `pages[index]`, or swaps it for an equal one that is cached."""
        key, page = self._key(salt, tokens, pages, index), pages[index]
        known = self._page_of.setdefault(key, page)
        if known == page:
            self._key_of[page] = key
        else:
            self.share(known)
            self._drop(page)
            pages[index] = known

    def forget_idle(self) -> None:
        while self._idle:
            self._blank.append(self._evict())

    def audit(self, holders: Iterable[Sequence[int]]) -> None:
        """Checks the books against every list of pages that is in use."""
        assert Counter(page for pages in holders for page in pages) == self._users
        assert sorted([*self._users, *self._blank, *self._idle]) == list(range(self.touched))
        assert self.touched <= self.count
        assert self._key_of == {page: key for key, page in self._page_of.items()}
        assert self._idle.keys() <= self._key_of.keys()
        assert self._key_of.keys().isdisjoint(self._blank)
        assert all(users == 1 or page in self._key_of for page, users in self._users.items())
        assert all(isinstance(before, str) or before in self._key_of for before, _ in self._page_of)

    def _key(self, salt: str, tokens: Sequence[int], pages: list[int], index: int) -> _Key:
        start = index * self.size
        return pages[index - 1] if index else salt, tuple(tokens[start : start + self.size])

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self.touched == self.count or len(self._idle) > self._keep:
            page = self._evict()
        else:
            page = self.touched
            self.touched += 1
        self._users[page] = 1
        return page

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page

    def _drop(self, page: int) -> None:
        if self._users[page] > 1:
            self._users[page] -= 1
            return
        del self._users[page]
        if page in self._key_of:
            self._idle[page] = None
        else:
            self._blank.append(page)
