"""Gives saved results to the rows that they answer. It is on disk, so that memory stays small."""

import sqlite3
from collections.abc import Iterator

from qiln.batch.keys import Key

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE saved (address INTEGER PRIMARY KEY, content, row, sample, taken DEFAULT 0);
CREATE UNIQUE INDEX samples ON saved (sample) WHERE sample IS NOT NULL;
CREATE TABLE wanted (place INTEGER PRIMARY KEY, content, row);
"""
_UNTAKEN = "SELECT address FROM saved WHERE content = ? AND taken = 0"


class Index:
    """A result is known by its address, and a row by its place among the rows."""

    def __init__(self) -> None:
        self.runs: set[str] = set()
        self._db = sqlite3.connect("")  # a temporary file
        self._db.executescript(_TABLES)

    def add(self, address: int, key: Key) -> None:
        """A kill can leave a sample in two files. Only the first counts."""
        self.runs.add(key.run)
        self._db.execute(
            "INSERT OR IGNORE INTO saved VALUES (?, ?, ?, ?, 0)",
            (address, key.content, key.row, key.sample or None),
        )

    def take(self, address: int, key: Key) -> bool:
        """Whether that result answers the key."""
        taking = "UPDATE saved SET taken = 1 WHERE address = ? AND content = ?"
        return self._db.execute(taking, (address, key.content)).rowcount > 0

    def want(self, place: int, key: Key) -> None:
        self._db.execute("INSERT INTO wanted VALUES (?, ?, ?)", (place, key.content, key.row))

    def matches(self) -> Iterator[tuple[int, int]]:
        """The place and the result of each wanted row that has one."""
        db = self._db
        db.execute("CREATE INDEX contents ON saved (content, taken, row)")
        db.execute("CREATE TABLE unmatched (place INTEGER PRIMARY KEY, content, row)")
        # First each row's own, so that a new row takes no sample from an equal one further down.
        for place, content, row in db.execute("SELECT * FROM wanted"):
            if (address := self._claim(f"{_UNTAKEN} AND row = ?", content, row)) is not None:
                yield place, address
            else:
                db.execute("INSERT INTO unmatched VALUES (?, ?, ?)", (place, content, row))
        for place, content, row in db.execute("SELECT * FROM unmatched"):
            query = _UNTAKEN if row else "SELECT address FROM saved WHERE content = ?"
            if (address := self._claim(query, content)) is not None:
                yield place, address

    def spare(self) -> Iterator[int]:
        """After `matches`: the results that no row has, without copies."""
        untaken = self._db.execute("""
            SELECT address FROM saved AS this WHERE NOT taken AND (sample IS NOT NULL OR address = (
                SELECT address FROM saved WHERE content = this.content ORDER BY taken DESC LIMIT 1
            )) ORDER BY address""")
        return (address for (address,) in untaken)

    def close(self) -> None:
        self._db.close()

    def _claim(self, query: str, *values: str) -> int | None:
        if (found := self._db.execute(f"{query} LIMIT 1", values).fetchone()) is None:
            return None
        self._db.execute("UPDATE saved SET taken = 1 WHERE address = ?", found)
        return int(found[0])
