"""Text for a terminal."""

from collections.abc import Container, Iterable, Sequence
from unicodedata import combining, east_asian_width


def printable(text: str) -> str:
    """Spell out line breaks and control characters, which would otherwise act on a terminal or a diagram."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: Container[str] = ()) -> str:
    """Give aligned columns of printable cells. Those whose heading is in `numbers` are aligned right."""
    columns = []
    for column in zip(headings, *rows, strict=True):
        cells = [printable(cell) for cell in column]
        width = max(map(_width, cells))
        pad = str.rjust if column[0] in numbers else str.ljust
        columns.append([pad(cell, width + len(cell) - _width(cell)) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _width(text: str) -> int:
    """Count a terminal's columns, of which a Chinese character takes two and a combining accent none."""
    if text.isascii():
        return len(text)
    return sum(2 if east_asian_width(c) in ("W", "F") else 1 for c in text if not combining(c))
