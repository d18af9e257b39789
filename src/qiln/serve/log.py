"""The server's log: each line has a time, and the name of the key whose request wrote it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from qiln.engine.tenant import current_tenant
from qiln.progress import logger, notice

_MOST_REMEMBERED = 1000  # clients choose the names
_LONGEST = 200
_said: set[str] = set()


class _Stamped(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="seconds")
        name = current_tenant().name
        return f"{time} {f'[{name}] ' if name else ''}{super().format(record)}"


@contextmanager
def stamped_log() -> Iterator[None]:
    """For a process that is a server. A program that mounts the app keeps its own format."""
    before = {handler: handler.formatter for handler in logger.handlers}
    for handler in before:
        handler.setFormatter(_Stamped())
    try:
        yield
    finally:
        for handler, formatter in before.items():
            handler.setFormatter(formatter)


def passing_over(what: str, name: str) -> None:
    """Says, the first time, that a part of a request has no effect here."""
    text = f"passing over {what} {name[:_LONGEST]!r}, here and in later requests"
    if text not in _said and len(_said) < _MOST_REMEMBERED:
        _said.add(text)
        notice(text)
