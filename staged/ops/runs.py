"""`Run`: a `range` whose ends may vary."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from staged.ir.sizes import ceil_div, indicator, minimum, varies


@dataclass(frozen=True, repr=False)
class Run:
    """`length` positions along an axis, from `start` in steps of `step`, which may be negative."""

    start: int
    length: int
    step: int = 1

    @staticmethod
    def whole(size: int) -> Run:
        return Run(0, size)

    @staticmethod
    def of(size: int, start: Any = None, stop: Any = None, step: Any = None) -> Run:
        """The positions that Python's slice takes from an axis of `size`."""
        if not varies(size, start, stop, step):
            taken = range(size)[start:stop:step]
            return Run(taken.start if taken else 0, len(taken), taken.step if taken[1:] else 1)
        step = 1 if step is None else step
        sign, ends = (1, (0, size)) if step > 0 else (-1, (size - 1, -1))
        start, stop = (
            end if given is None else clipped(from_start(given, size), *ends[::sign])
            for given, end in zip((start, stop), ends, strict=True)
        )
        return Run(start, at_least(ceil_div((stop - start) * sign, step * sign), 0), step)

    @property
    def last(self) -> int:
        return self.start + (self.length - 1) * self.step

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.start, self.length, self.step

    def with_sizes(self, replace: Callable[[Any], Any]) -> Run:
        return Run(*replace(self.sizes))

    def __repr__(self) -> str:
        steps = "" if self.step == 1 else f":{self.step}"
        return f"{self.start}:{self.start + self.length * self.step}{steps}"


def from_start(position: int, size: int) -> int:
    """`position` on an axis of `size`, counted from its end if it is negative."""
    return position + size * indicator(-position)


def at_least(size: int, low: int) -> int:
    """The larger of the two, in terms of the smaller. So `x[k:]` and `x[:-k]` get one length."""
    return size + low - minimum(size, low)


def clipped(size: int, low: int, high: int) -> int:
    return minimum(at_least(size, low), high)
