"""Plain tables for the terminal."""

from collections.abc import Collection, Sequence


def print_table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> None:
    """Those columns are set to the left, and the others, which hold figures, to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = ((str.ljust if n in left else str.rjust)(c, widths[n]) for n, c in enumerate(row))
        print("  ".join(cells).rstrip())
