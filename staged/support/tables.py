"""Tables for a terminal."""

from __future__ import annotations

from collections.abc import Sequence


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def first_few(names: Sequence[str], most: int) -> str:
    """The first `most` names, and a count of the rest."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
