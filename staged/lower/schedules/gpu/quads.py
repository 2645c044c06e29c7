"""What a GPU's tiles have in common: operands and results in vectors of four."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from staged.ir.dtypes import BOOL
from staged.ir.index import ZERO, Index, unravel
from staged.ir.sizes import ceil_div, maximum, minimum, most, varies
from staged.lower.builder import SCALAR, Builder, Lanes
from staged.lower.loops import Memory
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Writer
from staged.lower.values import Value

LANES = 4
_WIDEST_PANEL = 8


def panel_width(columns: int) -> int:
    """A product's panel width. It is the same for every tile, so tuning needs no other packing."""
    return min(_WIDEST_PANEL, ceil_div(most(columns), LANES) * LANES)


def quads_in(product: Contraction) -> int:
    return product.segments * ceil_div(product.run.size, LANES)


class Quad:
    """Four consecutive steps of a product's depth, within one run.

    The last quad of a run moves back to stay inside it, and the steps that it then repeats are
    zeroed. That is done to both operands, since 0 times infinity would be NaN. A quad that
    `is_whole` is known to lie inside its run.
    """

    def __init__(
        self, product: Contraction, segment: Index, step: Index, is_whole: bool = False
    ) -> None:
        self._product, self._builder, self._segment = product, product.builder, segment
        self._lanes = Lanes(
            LANES, LANES if is_whole else maximum(minimum(LANES, product.run.size), 1)
        )
        last = maximum(product.run.size - self._lanes.active, 0)
        self._first = step * LANES if is_whole else (step * LANES).clamp(0, last)
        self._moved, self._exists = self._first - step * LANES, self._builder.constant(True, BOOL)

    @staticmethod
    def numbered(product: Contraction, number: Index) -> Quad:
        """The quad of this number along the whole depth. Any past the end is all zeros."""
        count = quads_in(product)
        grid = product.segments, ceil_div(product.run.size, LANES)
        segment, step = unravel(number.clamp(0, maximum(count - 1, 0)), grid)
        quad = Quad(product, segment, step)
        quad._exists = product.builder.within(number, count)
        return quad

    def counts(self, lane: Index | int) -> Value:
        """Whether this step belongs in the sum: it exists, and no earlier quad has added it."""
        builder, lane = self._builder, ZERO + lane
        is_new = builder.within(self._moved + lane, LANES)
        return builder.all_of(self._exists, is_new, builder.within(lane, self._lanes.active))

    def left(self, batch: Index, row: Index) -> list[Value]:
        at, read = self._first + self._lanes.axis.index, self._product.left
        if varies(self._lanes.active):
            places = (self._lanes.pick(at, lane) for lane in range(LANES))
            elements = [read(batch, row, self._segment, place, SCALAR) for place in places]
        else:
            vector = read(batch, row, self._segment, at, self._lanes)
            elements = [vector.lane(lane) for lane in range(LANES)]
        return [self.counts(lane).select(element, 0) for lane, element in enumerate(elements)]

    def right(self, batch: Index, panel: Index, lane: Index | int, vector: Index | int) -> Value:
        product, step = self._product, (ZERO + lane).clamp(0, self._lanes.active - 1)
        depth = self._segment * product.run.size + self._first + step
        offset = product.packed_offset(batch, panel.clamp(0, product.panels - 1), depth)
        return self.counts(lane).select(product.right_vector(offset + vector * LANES, LANES), 0)


def multiplied(
    product: Contraction, left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value]
) -> list[Value]:
    """Adds one step of depth to `sums`: each row's element times each vector of columns."""
    pairs = [(element, vector) for element in left for vector in right]
    return [product.multiply_add(a, b, total) for (a, b), total in zip(pairs, sums, strict=True)]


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


def in_scratch(builder: Builder, sums: Sequence[Value]) -> Memory:
    """The sums in an array, so that a loop can go over them and the epilogue is written once."""
    finished = builder.scratch(sums[0].dtype, len(sums) * LANES)
    for at, total in enumerate(sums):
        builder.store(finished, ZERO + at * LANES, total)
    return finished


def finish_sums(
    writer: Writer, sums: Sequence[Value], place: Callable[[Index], tuple[Index, Index, Index]]
) -> None:
    finished = in_scratch(writer.builder, sums)
    writer.builder.loop(
        len(sums), lambda at: finish_vector(writer, place(at), finished, at * LANES)
    )
