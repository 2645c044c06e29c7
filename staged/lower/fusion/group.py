"""A kernel while fusion is deciding what goes into it."""

from __future__ import annotations

from dataclasses import dataclass, field

from staged.ir.graph import Var
from staged.ir.index import Axis, Coords, axes_of, volume
from staged.ir.sizes import is_within, most
from staged.lower.kernel import Panel
from staged.lower.long_axes import LONGEST_REDUCTION
from staged.lower.probe import AxisPool

# The most terms that one row may loop through, to keep within lavapipe's 65,535 iterations.
_ROW_BUDGET = 3 * LONGEST_REDUCTION


@dataclass(eq=False)
class Group:
    """The values that one kernel will compute, over `axes`."""

    axes: tuple[Axis, ...]
    pool: AxisPool
    panel: Panel | None = None
    #: What it stores, and which element of it at each point of `axes`.
    stores: dict[Var, Coords] = field(default_factory=dict)
    #: A contraction and its epilogue's values, each with its element at each point of `axes`.
    members: dict[Var, Coords] = field(default_factory=dict)
    #: How many leading axes pick a row, once something is computed once per row.
    row_rank: int | None = None
    #: For an update, the value in whose buffer it works.
    overwrites: Var | None = None
    #: The values that it may need a buffer for: those it stores, and those it might only load.
    touched: set[Var] = field(default_factory=set)
    #: If it computes a line at once, the axes along that. It reads its operands once for them all.
    within_line: frozenset[Axis] = frozenset()
    _row_work: int = 0

    def compute_per_row(self, coords: Coords, size: int, work: int = 0) -> bool:
        """Whether the group can compute a value of `size` elements once per row, at `coords`.

        If so, it records which axes pick a row, and the `work` that the value adds to each.
        """
        rank = len(axes_of(coords))
        rows, inner = self.axes[:rank], self.axes[rank:]
        if (
            self.panel
            or self.overwrites
            or self.row_rank not in (None, rank)
            or axes_of(coords) != set(rows)
            or not is_within(volume(rows), size)
            or most(volume(inner)) > LONGEST_REDUCTION
            or (self._row_work and self._row_work + work + most(volume(inner)) > _ROW_BUDGET)
        ):
            return False
        self.row_rank = rank
        self._row_work += work
        self.pool.share_with_reductions(inner)
        return True
