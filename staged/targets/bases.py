"""The table of base addresses through which a native kernel finds its buffers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from typing import Any

from staged.targets.program import Place, Program, Space


def in_base_order(
    arguments: Iterable[Any],
    donated: Iterable[Any],
    results: Iterable[Any],
    weights: Iterable[Any] = (),
    arena: Iterable[Any] = (),
) -> tuple[Any, ...]:
    """The table's order. What changes at each call comes first, so a call writes only that."""
    return *arguments, *donated, *results, *weights, *arena


class Bases:
    """A program's table. With `weight_offsets`, the weights lie in one block and share a base."""

    def __init__(self, program: Program, weight_offsets: Sequence[int] | None = None) -> None:
        def slots(space: Space, tensors: Sized) -> list[tuple[Space, int]]:
            return [(space, at) for at in range(len(tensors))]

        order = in_base_order(
            slots(Space.ARGUMENT, program.arguments),
            slots(Space.DONATED, program.donated),
            slots(Space.RESULT, program.results),
            slots(Space.WEIGHT, program.weights) if weight_offsets is None else [(Space.WEIGHT, 0)],
            [(Space.ARENA, 0)],
        )
        self._weight_offsets = weight_offsets
        #: Each base's position in the table, by its space and its number in that space.
        self.positions = {slot: position for position, slot in enumerate(order)}

    def locate(self, place: Place) -> tuple[int, int]:
        """The position of a buffer's base, and the buffer's offset from it in bytes."""
        if place.space is Space.ARENA:
            return self.positions[Space.ARENA, 0], place.at
        if place.space is Space.WEIGHT and self._weight_offsets is not None:
            return self.positions[Space.WEIGHT, 0], self._weight_offsets[place.at]
        return self.positions[place.space, place.at], 0
