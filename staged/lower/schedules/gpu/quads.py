"""What Vulkan's tiles have in common: operands and results in vectors of four."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from staged.ir.dtypes import BOOL
from staged.ir.index import ZERO, Index, ceil_div, unravel
from staged.lower.loops import Memory, Value
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Lanes, Writer

LANES = 4
_WIDEST_PANEL = 8


def panel_width(columns: int) -> int:
    """The same for every tile, so that tuning needs no other packing."""
    return min(_WIDEST_PANEL, ceil_div(columns, LANES) * LANES)


def quads_in(product: Contraction) -> int:
    return product.segments * ceil_div(product.run.size, LANES)


class Quad:
    """Four steps of one run of depth. The last of a run moves back, and zeroes what it repeats.

    Both operands are zeroed, as the other one may be infinite.
    """

    def __init__(self, product: Contraction, segment: Index, step: Index) -> None:
        self._product, self._builder, self._segment = product, product.builder, segment
        self._lanes = Lanes(LANES, min(LANES, product.run.size))
        self._first = (step * LANES).clamp(0, product.run.size - self._lanes.active)
        self._moved, self._exists = self._first - step * LANES, self._builder.constant(True, BOOL)

    @staticmethod
    def numbered(product: Contraction, number: Index) -> Quad:
        """Along the whole depth. One past its end is all zeros."""
        count = quads_in(product)
        grid = product.segments, count // product.segments
        quad = Quad(product, *unravel(number.clamp(0, count - 1), grid))
        quad._exists = product.builder.within(number, count)
        return quad

    def counts(self, lane: Index | int) -> Value:
        builder, lane = self._builder, ZERO + lane
        is_new = builder.within(self._moved + lane, LANES)
        return builder.all_of(self._exists, is_new, builder.within(lane, self._lanes.active))

    def left(self, batch: Index, row: Index) -> list[Value]:
        at = self._first + self._lanes.axis.index
        vector = self._product.left(batch, row, self._segment, at, self._lanes)
        return [self.counts(lane).select(vector.lane(lane), 0) for lane in range(LANES)]

    def right(self, batch: Index, panel: Index, lane: Index | int, vector: Index | int) -> Value:
        product, step = self._product, (ZERO + lane).clamp(0, self._lanes.active - 1)
        depth = self._segment * product.run.size + self._first + step
        offset = product.packed_offset(batch, panel.clamp(0, product.panels - 1), depth)
        return self.counts(lane).select(product.right_vector(offset + vector * LANES, LANES), 0)


def multiplied(left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """One step of depth: each row's element times each vector of columns."""
    pairs = [(element, vector) for element in left for vector in right]
    return [a.mul_add(b, total) for (a, b), total in zip(pairs, sums, strict=True)]


def finish_vector(
    writer: Writer, place: tuple[Index, Index, Index], memory: Memory, offset: Index
) -> None:
    """Runs the epilogue on four sums in `memory`, if their batch, row and column exist."""
    builder, product, (batch, row, first) = writer.builder, Contraction(writer), place
    columns = product.columns.size

    def finish(column: Index, lanes: Lanes) -> None:
        at = offset if lanes.width == LANES else offset + column - first
        product.finish(batch, row, column, lanes, builder.load(memory, at, lanes.width))

    inside = builder.within(row, product.rows.size), builder.within(first, columns)
    with builder.when(builder.all_of(*inside)):
        writer.sweep(columns, first, LANES, writer.machine.lanes_for(columns), finish)


def finish_sums(
    writer: Writer, sums: Sequence[Value], place: Callable[[Index], tuple[Index, Index, Index]]
) -> None:
    """Through scratch, so that the epilogue is written once and not for each of the sums."""
    builder = writer.builder
    finished = builder.scratch(sums[0].dtype, len(sums) * LANES)
    for at, total in enumerate(sums):
        builder.store(finished, ZERO + at * LANES, total)
    builder.loop(len(sums), lambda at: finish_vector(writer, place(at), finished, at * LANES))
