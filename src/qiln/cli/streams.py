"""Standard streams that are closed, or that hold text which nobody asked for."""

import os
import stat
import sys
from contextlib import suppress

from qiln.errors import OptionError


def open_closed_streams() -> None:
    """Otherwise the next file to be opened would get descriptor 0, 1 or 2, and be written over."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            os.open(os.devnull, os.O_RDWR)  # the lowest free number
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdin is None:
        sys.stdin = open(os.devnull)  # noqa: SIM115


def require_stdout(is_needed: bool = True) -> None:
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        if is_needed:
            raise OptionError("standard output is closed; send it to a file, or to /dev/null")


def print_error(text: str) -> None:
    """Where stderr is full or broken, the exit status must still tell."""
    with suppress(OSError):
        print(f"qiln: error: {text}", file=sys.stderr)


def has_unread_input() -> bool:
    """Reads none of it, since it may be meant for a later command, as in `while read`."""
    status = os.fstat(0)
    if stat.S_ISREG(status.st_mode):
        return os.lseek(0, 0, os.SEEK_CUR) < status.st_size
    if not stat.S_ISFIFO(status.st_mode) and not stat.S_ISSOCK(status.st_mode):
        return False
    import fcntl
    import termios

    with suppress(OSError):
        return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False
