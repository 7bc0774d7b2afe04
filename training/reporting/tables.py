"""Plain-text tables, which stay whole in a pipe or a narrow log."""

from collections.abc import Sequence

Table = tuple[list[str], list[list[str]]]
"""A header and rows."""


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
