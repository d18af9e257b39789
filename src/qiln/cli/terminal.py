"""Printing a model's text, which must not be able to command the terminal."""

import os
from typing import TextIO

# An escape sequence can rewrite the screen or set the clipboard, so each control character but
# tab and line feed is shown: as its Unicode picture, or by its number where it has none.
_VISIBLE = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"},
    **{code: f"\\x{code:x}" for code in range(0x7F, 0xA0)},
}
_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


def print_text(text: str, stream: TextIO, *, dim: bool = False) -> None:
    """A pipe or a file gets the text exactly."""
    if stream.isatty():
        text = text.translate(_VISIBLE)
        if dim and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"{_DIM}{text}{_NORMAL}"  # in one write, so that Ctrl-C leaves nothing dim
    stream.write(text)
    stream.flush()
