"""A tiled kernel seen as a batch of matrix products. Every tile schedule starts from this."""

from __future__ import annotations

from collections.abc import Iterator

from staged.ir.dtypes import FLOAT16
from staged.ir.index import ZERO, Axis, Index, volume
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div, varies
from staged.lower.builder import SCALAR, Lanes
from staged.lower.integers.words import Codes
from staged.lower.kernel import positions_of
from staged.lower.loops import Memory
from staged.lower.numerics import byte_products, formats
from staged.lower.schedules.evaluation import Writer
from staged.lower.values import Value


class Contraction:
    """The operands and the epilogue of a tiled kernel, by batch, row, column and depth.

    The depth is `segments` runs along the axis `run`. In a convolution, a segment is a tap and its
    run is the channels. The right operand is packed in `panels` of `width` columns.
    """

    def __init__(self, writer: Writer) -> None:
        self.writer, self.builder = writer, writer.builder
        self.batch, self.rows, self.columns = writer.kernel.axes
        assert writer.kernel.panel is not None
        self.panel = writer.kernel.panel
        self.width, self.pairs = self.panel.width, self.panel.pairs
        self.panels = ceil_div(self.columns.size, self.width)
        (self._total,) = writer.kernel.reductions
        self.codes: Codes | None = writer.kernel.codes
        #: Whether each segment is a group, whose integer sums are scaled before they are added.
        self.is_grouped = writer.kernel.is_grouped
        summed, self._depth_axes = self._total, self._total.bound
        if self.is_grouped:
            as_float, self._group_scale = self._total.args[0].args
            summed, self._group_start = as_float.args[0].args
            self._depth_axes += summed.bound
        #: Of the sums in registers, and of those that the epilogue is given.
        self.dtype, self.result_dtype = summed.dtype, self._total.dtype
        *self._outer_depth, self.run = self._depth_axes
        self.segments = volume(self._outer_depth)
        self.depth = self.segments * self.run.size
        self.lhs, rhs = summed.args[0].args
        rhs = rhs.args[0] if rhs.op == "convert" else rhs
        self.packed, self.packed_dtype = writer.buffers[rhs.detail], rhs.dtype
        assert rhs.index is not None
        origin = dict.fromkeys([self.columns, *self._depth_axes], ZERO)
        self._packed_start = rhs.index.substitute(origin)
        self.widens_in_software = rhs.dtype == FLOAT16 and self.packed.dtype != FLOAT16

    def _along_run(self, stored: Expr) -> Index | None:
        """The index of `stored`, if it is a load that is contiguous along the whole depth."""
        index = stored.index if stored.op == "load" and self.segments == 1 else None
        return index if index is not None and index.stride(self.run) == 1 else None

    @property
    def has_contiguous_rows(self) -> bool:
        """Whether the left operand can be read where it lies, with no padding or widening."""
        return self._along_run(self.lhs.args[0] if self.pairs else self.lhs) is not None

    @property
    def has_contiguous_runs(self) -> bool:
        """Whether each of several segments can be read where it lies, as a padded image's can."""
        index = self.lhs.index if self.lhs.op == "load" and self.segments != 1 else None
        return index is not None and index.stride(self.run) == 1 and not varies(self.depth)

    def left(self, batch: Index, row: Index, segment: Index, at: Index, lanes: Lanes) -> Value:
        """The left operand, padded and widened. Rows past the last repeat it."""
        positions: dict[Axis, Index] = {
            self.batch: batch,
            self.rows: row.clamp(0, self.rows.size - 1),
            self.run: at,
            **positions_of(self._outer_depth, segment),
        }
        return self.writer.at(positions, lanes).value(self.lhs)

    def prefetch_left(self, batch: Index, row: Index, at: Index) -> None:
        """Prefetches the left operand, but only where its address is cheap to compute."""
        stored = self.lhs.args[0] if self.lhs.op == "convert" else self.lhs
        if (index := self._along_run(stored)) and index.stride(self.rows):
            index = index.substitute({self.batch: batch, self.rows: row, self.run: at})
            self.builder.prefetch(self.writer.buffers[stored.detail], index)

    def rows_of_results(
        self, batch: Index, row: Index, column: Index
    ) -> Iterator[tuple[Memory, Index]]:
        """Where this element lies in each row-major tensor that the epilogue reads or writes."""
        kernel = self.writer.kernel
        accesses = [(store.buffer, store.index) for store in kernel.stores]
        accesses += [(x.detail, x.index) for x in kernel.exprs if x.op == "load" and x.index]
        for number, index in dict.fromkeys(accesses):
            is_plain = index.stride(self.columns) == 1 and index.stride(self.rows)
            if is_plain and index.axes <= set(kernel.axes):
                point = {self.batch: batch, self.rows: row, self.columns: column}
                yield self.writer.buffers[number], index.substitute(point)

    def left_at(self, row: Index, depth: Index, lanes: Lanes) -> Value:
        """The left operand of the first batch, at a position along the whole depth."""
        positions = {self.batch: ZERO, self.rows: row, **positions_of(self._total.bound, depth)}
        return self.writer.at(positions, lanes).value(self.lhs)

    def packed_offset(self, batch: Index, panel: Index, depth: Index) -> Index:
        """Where a row of a panel starts in the packed buffer."""
        start = self._packed_start.substitute({self.batch: batch})
        return start + self.panel.offset(self.depth, panel, depth)

    def left_pair(self, batch: Index, row: Index, at: Index) -> Value:
        """Two neighbouring elements of the left operand, in one word. Its rows are contiguous."""
        stored, row = self.lhs.args[0], row.clamp(0, self.rows.size - 1)
        assert stored.index is not None
        index = stored.index.substitute({self.batch: batch, self.rows: row, self.run: at})
        return self.builder.load_pairs(self.writer.buffers[stored.detail], index)

    def left_words(
        self, batch: Index, row: Index, segment: Index, at: Index, part: int, lanes: Lanes = SCALAR
    ) -> Value:
        """The word on the left that meets one part of a word on the right, or a few from there."""
        positions = {self.batch: batch, self.rows: row.clamp(0, self.rows.size - 1), self.run: at}
        assert self.lhs.index is not None
        index = self.lhs.index.substitute(positions | positions_of(self._outer_depth, segment))
        memory = self.writer.buffers[self.lhs.detail]
        return self.builder.load(memory, index + part, lanes.width, lanes.active)

    def of_group(
        self, batch: Index, row: Index, column: Index, group: Index, lanes: Lanes
    ) -> tuple[Value, Value]:
        """What a group's sums start from, and their scale. Columns past the last are padding."""
        row = row.clamp(0, self.rows.size - 1)
        positions = {self.batch: batch, self.rows: row, self.columns: column}
        point = self.writer.at(positions | positions_of(self._outer_depth, group), lanes)
        return point.value(self._group_start), point.value(self._group_scale)

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        """`total` plus one element on the left times a vector on the right."""
        if self.codes:
            return byte_products.multiply_add(left, right, total, self.codes)
        return left.mul_add(right, total)

    def right(self, offset: Index, lanes: int) -> list[Value]:
        """One row of a panel, widened, as vectors. With `pairs`, two rows as words of pairs."""
        if self.pairs:
            starts = range(0, 2 * self.width, 2 * lanes)
            return [self.builder.load_pairs(self.packed, offset + at, lanes) for at in starts]
        return [self.right_vector(offset + at, lanes) for at in range(0, self.width, lanes)]

    def right_vector(self, offset: Index, lanes: int) -> Value:
        loaded = self.builder.load(self.packed, offset, lanes)
        return formats.decoded(loaded, self.packed_dtype, self.writer.machine.half)

    def prefetch_words(self, batch: Index, row: Index, ahead: Index) -> None:
        """Prefetches the left operand, some words past where a row starts."""
        assert self.lhs.index is not None
        positions = dict.fromkeys(self._depth_axes, ZERO) | {self.batch: batch, self.rows: row}
        memory = self.writer.buffers[self.lhs.detail]
        self.builder.prefetch(memory, self.lhs.index.substitute(positions) + ahead)

    def finish(self, batch: Index, row: Index, column: Index, lanes: Lanes, total: Value) -> None:
        """Runs the epilogue on finished sums."""
        point = self.writer.at({self.batch: batch, self.rows: row, self.columns: column}, lanes)
        point.provide(self._total, total)
        point.store_results()
