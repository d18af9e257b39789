"""What Qiln says while it works. Set the "qiln" logger to WARNING to hear only warnings."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

BAR_DELAY_SECONDS = 0.3  # quick stages show no bar


class _CurrentStderr(logging.Handler):
    """Looks the stream up each time, because callers and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is not None:
            with suppress(OSError):  # a full or broken stderr must not cost the results
                print(f"qiln: {record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("qiln")
if not logger.handlers:
    logger.addHandler(_CurrentStderr())
    logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def notice(text: str) -> None:
    logger.info("%s", text)


def warn(text: str) -> None:
    """For what bears on who has access, or on whether results are right. `--quiet` shows it too."""
    logger.warning("%s", text)


def shows_bars() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yields the items, with a progress bar when stderr is a terminal."""
    if not shows_bars():
        yield from items
        return
    from tqdm import tqdm

    with tqdm(items, label, total, leave=False, delay=BAR_DELAY_SECONDS) as bar:
        yield from bar
