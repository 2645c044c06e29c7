"""What the schedules share that hold a whole line in scratch: a sort, and a Fourier transform."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from staged.ir.dtypes import DType
from staged.ir.index import Index
from staged.lower.builder import Builder
from staged.lower.loops import Memory

#: `deal(count, body)` runs `body` for each item: in a loop, or by a team.
Deal: TypeAlias = Callable[[int, Callable[[Index], None]], None]


class Crew(NamedTuple):
    """Whoever works on a line: one thread, or a whole workgroup."""

    builder: Builder
    deal: Deal

    def scratch(self, dtype: DType, size: int) -> Memory:
        return self.builder.scratch(dtype, size, is_shared=bool(self.builder.workgroup))

    def each(self, count: int, body: Callable[[Index], None]) -> None:
        """Deals out the items, and waits until all are done."""
        self.deal(count, body)
        if self.builder.workgroup:
            self.builder.barrier()
