"""Products of a few rows with a matrix that is read where it lies, once for all the rows.

That is attention for one token: the rows are the heads that share keys and values, and reading the
cache is the limit.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from staged.ir import scalar
from staged.ir.dtypes import FLOAT32
from staged.ir.index import ZERO, Axis, Index, unravel, volume
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div, least, maximum, minimum, most, round_up, varies
from staged.lower.builder import Lanes
from staged.lower.few_rows import MOST_ROWS, NARROWEST_HEAD, WIDEST_HEAD
from staged.lower.kernel import Kernel, positions_of
from staged.lower.loops import Opcode
from staged.lower.schedules.blocking import CACHE_LINE
from staged.lower.schedules.evaluation import Point, Writer
from staged.lower.values import Value

_AHEAD = 32  # How many keys ahead the cache is prefetched.
_MOST_UNROLLED = 8  # In vectors along the depth.


@dataclass(frozen=True)
class Streamed:
    """A kernel whose one reduction is such a product. Its last axis is the columns."""

    total: Expr
    #: The load of the matrix.
    matrix: Expr
    #: The rows, which the matrix does not depend on. One row has no axis.
    rows: Axis | None
    #: Whether the matrix is contiguous along the depth, as keys are, and not along the columns.
    is_along_depth: bool

    @staticmethod
    def of(kernel: Kernel, lanes: int) -> Streamed | None:
        if kernel.inner or len(kernel.reductions) != 1 or not kernel.axes or kernel.is_update:
            return None
        (total,), (*outer, columns) = kernel.reductions, kernel.axes
        is_sum = (total.detail, total.dtype, total.args[0].op) == ("add", FLOAT32, "mul")
        if not is_sum or len(total.bound) != 1 or kernel.line_op or kernel.mixes:
            return None
        (depth,), (left, right) = total.bound, total.args[0].args
        loads = [
            x for x in scalar.walk([right]) if x.op == "load" and {depth, columns} <= x.free_axes
        ]
        if columns in left.free_axes or len(loads) != 1 or (index := loads[0].index) is None:
            return None
        if any(x.op == "lookup" for x in kernel.exprs) or most(depth.size) < NARROWEST_HEAD:
            return None
        shared = (a for a in outer if a not in right.free_axes and not varies(a.size))
        rows = next((axis for axis in shared if axis.size <= MOST_ROWS), None)
        is_along_depth = index.stride(depth) == 1
        contiguous = depth if is_along_depth else columns
        is_head = most(contiguous.size) <= WIDEST_HEAD
        if index.stride(contiguous) != 1 or most(columns.size) < lanes or not (rows or is_head):
            return None
        return Streamed(total, loads[0], rows, is_along_depth)


def streaming(writer: Writer, product: Streamed, registers: int) -> None:
    _Task(writer, product, registers).write()


class _Task:
    """Writes tasks that each take some blocks of columns, for all of the rows."""

    def __init__(self, writer: Writer, product: Streamed, registers: int) -> None:
        self._writer, self._builder, self._product = writer, writer.builder, product
        *outer, self._columns = writer.kernel.axes
        self._batch = [axis for axis in outer if axis != product.rows]
        (self._depth,) = product.total.bound
        self._height = product.rows.size if product.rows else 1
        self._width = lanes = writer.machine.lanes
        while (
            not product.is_along_depth
            and self._width < most(self._columns.size)
            and (self._height + 1) * 2 * self._width // lanes + 2 <= registers
        ):
            self._width *= 2

    def write(self) -> None:
        writer, columns, width = self._writer, self._columns.size, self._width
        grain = maximum(writer.machine.grain // maximum(self._depth.size, 1), 1)
        span = round_up(minimum(grain, columns), width)
        parts = ceil_div(columns, round_up(grain, width))
        block = self._along_depth if self._product.is_along_depth else self._along_columns

        def piece(number: Index) -> None:
            batch, part = unravel(number, (volume(self._batch), parts))
            head = writer.at(positions_of(self._batch, batch))
            writer.sweep(columns, part * span, span, width, lambda at, its: block(head, at, its))

        writer.in_tasks(volume(self._batch) * parts, grain // span, piece)

    def _in_row(self, point: Point, row: Index | int) -> Point:
        rows = self._product.rows
        return point.moved({rows: ZERO + row} if rows else {})

    def _added(self, point: Point, sums: list[Value], has_idle_lanes: bool = False) -> list[Value]:
        """Each row's sums, with the terms at this point."""
        left, right = self._product.total.args[0].args
        shared = point.value(right)

        def masked(x: Value) -> Value:
            return point.lanes.where_active(x, 0) if has_idle_lanes else x

        return [
            masked(self._in_row(point, row).value(left)).mul_add(masked(shared), total)
            for row, total in enumerate(sums)
        ]

    def _zeros(self) -> list[Value]:
        return [self._builder.constant(0, FLOAT32, self._width)] * self._height

    def _prefetch(self, point: Point, keys: Axis, count: int) -> None:
        """`count` elements of the matrix, some keys further on."""
        matrix = self._product.matrix
        assert matrix.index is not None
        start = matrix.index.substitute({**point.positions, keys: point.positions[keys] + _AHEAD})
        for at in range(0, min(count, WIDEST_HEAD), CACHE_LINE // matrix.dtype.itemsize):
            self._builder.prefetch(self._writer.buffers[matrix.detail], start + at)

    def _finish(self, results: Point, total: Callable[[Index], Value]) -> None:
        def one_row(row: Index) -> None:
            (point := self._in_row(results, row)).provide(self._product.total, total(row))
            point.store_results()

        self._builder.loop(self._height, one_row)

    def _along_columns(self, head: Point, position: Index, lanes: Lanes) -> None:
        builder, width, results = (
            self._builder,
            self._width,
            head.moved({self._columns: position}, lanes),
        )

        def step(k: Index, sums: list[Value]) -> list[Value]:
            first = head.moved({self._columns: lanes.pick(position, 0), self._depth: k})
            self._prefetch(first, self._depth, most(lanes.active))
            return self._added(results.moved({self._depth: k}), sums)

        held = builder.scratch(FLOAT32, self._height * width)
        for row, total in enumerate(builder.fold(self._depth.size, self._zeros(), step)):
            builder.store(held, ZERO + row * width, total)
        self._finish(results, lambda row: builder.load(held, row * width, width))

    def _along_depth(self, head: Point, position: Index, lanes: Lanes) -> None:
        """Each column gives a vector of partial sums, and a block of those is summed at once."""
        builder, width = self._builder, self._width
        held = builder.scratch(FLOAT32, self._height * width * width)

        def one_column(at: Index) -> None:
            # An idle lane repeats the last column, so that all that is summed has been written.
            lane = at if least(lanes.active) == width else at.clamp(0, lanes.active - 1)
            column = head.moved({self._columns: position.substitute({lanes.axis: lane})})
            self._prefetch(column.moved({self._depth: ZERO}), self._columns, most(self._depth.size))
            for row, total in enumerate(self._partial_sums(column)):
                builder.store(held, (at + row * width) * width, total)

        def total(row: Index) -> Value:
            starts = ((row * width + at) * width for at in range(width))
            return _lane_sums([builder.load(held, start, width) for start in starts])

        builder.loop(width, one_column)
        self._finish(head.moved({self._columns: position}, lanes), total)

    def _partial_sums(self, column: Point) -> list[Value]:
        width, sums = self._width, self._zeros()
        whole, left_over = divmod(self._depth.size, width)

        def step(at: Index, sums: list[Value], lanes: Lanes = Lanes(width, width)) -> list[Value]:  # noqa: B008
            point = column.moved({self._depth: at * width + lanes.axis.index}, lanes)
            return self._added(point, sums, has_idle_lanes=True)

        if varies(whole) or whole > _MOST_UNROLLED:
            sums = self._builder.fold(whole, sums, step)
        else:
            for at in range(whole):
                sums = step(ZERO + at, sums)
        turns, tail = self._writer.machine.tail(left_over, width)
        return self._builder.fold(turns, sums, lambda _, sums: step(ZERO + whole, sums, tail))


def _lane_sums(vectors: list[Value]) -> Value:
    """A vector with the sum of each one's lanes. There are as many as they have lanes."""
    builder, width, distance = vectors[0].builder, len(vectors), 1
    while len(vectors) > 1:
        own = tuple(lane + width * bool(lane & distance) for lane in range(width))
        partners = tuple(lane ^ distance for lane in own)
        vectors = [
            builder.emit(Opcode.SHUFFLE, FLOAT32, width, a, b, detail=own)
            + builder.emit(Opcode.SHUFFLE, FLOAT32, width, a, b, detail=partners)
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        distance *= 2
    return vectors[0]
