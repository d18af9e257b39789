"""What Qiln says while it works. Set the "qiln" logger to WARNING to hear only warnings."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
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
        lines, total = Lines(), len(items) if isinstance(items, Sized) else total
        for done, item in enumerate(items, 1):
            yield item
            lines.note(f"{label}: {done} of {total}" if total else f"{label}: {done}")
        return
    from tqdm import tqdm

    with tqdm(items, label, total, leave=False, delay=BAR_DELAY_SECONDS) as bar:
        yield from bar


class Lines:
    """Says now and then how far long work has come, where no bar does."""

    def __init__(self) -> None:
        self._began = self._said = time.monotonic()

    def note(self, text: str) -> None:
        if (now := time.monotonic()) - self._said >= LINE_SECONDS and not shows_bars():
            self._said = now
            notice(f"{text} after {now - self._began:.0f} s")


@contextmanager
def still(doing: str) -> Iterator[None]:
    """For one long call, which cannot say how far it has come."""
    lines, over = Lines(), threading.Event()

    def report() -> None:
        while not over.wait(LINE_SECONDS):
            lines.note(f"still {doing}")

    threading.Thread(target=report, name="qiln-progress", daemon=True).start()
    try:
        yield
    finally:
        over.set()
