"""Stretches of bytes, each a start and a stop, kept in order."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator


def add_span(spans: list[tuple[int, int]], start: int, stop: int) -> None:
    """Spans that touch or overlap are joined, which keeps the list short and stretches long."""
    first = last = bisect.bisect(spans, (start, stop))
    if first and spans[first - 1][1] >= start:
        first -= 1
        start, stop = spans[first][0], max(stop, spans[first][1])
    while last < len(spans) and spans[last][0] <= stop:
        stop, last = max(stop, spans[last][1]), last + 1
    spans[first:last] = [(start, stop)]


class Occupancy:
    """Which bytes are taken during which steps.

    It is a segment tree over the steps, so a long lifetime costs little more than a short one.
    """

    def __init__(self, steps: int) -> None:
        self._first_leaf = 1 << steps.bit_length()
        #: By node, what is taken during all of its steps, and what during any.
        self._throughout: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._ever: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def take(self, life: range, start: int, stop: int) -> None:
        for node in self._within(life):
            add_span(self._throughout[node], start, stop)
        for node in {*self._within(life), *self._at_the_ends(life)}:
            add_span(self._ever[node], start, stop)

    def taken(self, life: range) -> list[tuple[int, int]]:
        """The spans that are taken at some step of `life`, in order. They may overlap."""
        spans = {span for node in self._within(life) for span in self._ever[node]}
        return sorted(spans.union(*(self._throughout[node] for node in self._at_the_ends(life))))

    def _within(self, life: range) -> Iterator[int]:
        """The fewest nodes that make up `life`."""
        low, high = life.start + self._first_leaf, life.stop + self._first_leaf
        while low < high:
            yield from [low] * (low % 2) + [high - 1] * (high % 2)
            low, high = (low + 1) // 2, high // 2

    def _at_the_ends(self, life: range) -> set[int]:
        """The nodes that hold its first or its last step."""
        levels = range(self._first_leaf.bit_length())
        return {(step + self._first_leaf) >> up for step in (life[0], life[-1]) for up in levels}
