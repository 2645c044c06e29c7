"""Which calls a trace with varying sizes serves, and where a call's sizes are read from."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from staged.ir.dtypes import Shape
from staged.ir.sizes import Symbol, evaluator
from staged.ir.sizes.assumptions import as_linear
from staged.jit.shapes import AxisOf


class Coverage:
    """The symbolic shapes of some of a call's leaves, and the sizes that may not be negative."""

    def __init__(self, shapes: Mapping[int, Shape], conditions: Sequence[int]) -> None:
        self.shapes, self.conditions = dict(shapes), tuple(conditions)
        #: For each symbol, an axis whose size is `scale * symbol + offset`, with those two.
        self.origins: dict[Symbol, tuple[AxisOf, int, int]] = {}
        for leaf, shape in shapes.items():
            for axis, size in enumerate(shape):
                if linear := as_linear(size):
                    self.origins.setdefault(linear[0], (AxisOf(leaf, axis), *linear[1:]))
        self.symbols = tuple(self.origins)
        limits = [end for s in self.symbols for end in (s.size - s.low, s.high - s.size)]
        sizes = [*itertools.chain(*shapes.values()), *limits, *conditions]
        self._evaluate = evaluator(self.symbols, sizes)

    def sizes(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        """The value of each symbol in a call that this covers."""
        origins = self.origins.values()
        return tuple([(leaves[at].shape[axis] - n) // m for (at, axis), m, n in origins])

    def covers(
        self, traced: tuple[Any, ...], given: tuple[Any, ...], leaves: Sequence[Any]
    ) -> bool:
        """Whether a call with the types `given` is served by the trace of one with `traced`."""
        if traced[0] != given[0]:
            return False
        if any(getattr(leaves[at], "ndim", None) != len(its) for at, its in self.shapes.items()):
            return False
        values = iter(self._evaluate(*self.sizes(leaves)))
        expected: list[Hashable] = list(traced)
        for at, shape in self.shapes.items():
            expected[at + 1] = tuple(itertools.islice(values, len(shape))), traced[at + 1][1]
        return tuple(expected) == given and min(values, default=0) >= 0
