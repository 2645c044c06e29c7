"""Stretches of bytes, each a start and a stop, kept in order."""

from __future__ import annotations

import bisect


def add_span(spans: list[tuple[int, int]], start: int, stop: int) -> None:
    """Touching spans are joined, which keeps the list short and free stretches long."""
    at = bisect.bisect(spans, (start, stop))
    if at < len(spans) and spans[at][0] == stop:
        stop = spans.pop(at)[1]
    if at and spans[at - 1][1] == start:
        at -= 1
        start = spans.pop(at)[0]
    spans.insert(at, (start, stop))
