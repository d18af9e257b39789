"""What Qiln says while it works. Set the "qiln" logger to WARNING to hear only warnings."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

BAR_DELAY_SECONDS = 0.3  # quick stages show no bar
LINE_SECONDS = 30.0  # between lines of progress, where there is no terminal to draw a bar on


class _CurrentStderr(logging.Handler):
    """Looks the stream up each time, because callers and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is not None:
            with suppress(OSError):  # a full or broken stderr must not cost the results
                print(f"qiln: {self.format(record)}", file=sys.stderr, flush=True)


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
    """Yields the items, with a progress bar on a terminal, or else a line now and then."""
    if not shows_bars():
        yield from _with_lines(items, label, len(items) if isinstance(items, Sized) else total)
        return
    from tqdm import tqdm

    with tqdm(items, label, total, leave=False, delay=BAR_DELAY_SECONDS) as bar:
        yield from bar


def _with_lines(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    began = said = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - said >= LINE_SECONDS:
            said, whole = now, f" of {total}" if total else ""
            notice(f"{label}: {done}{whole} after {now - began:.0f} s")
