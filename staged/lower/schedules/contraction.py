"""A tiled kernel seen as a batch of matrix products. Every tile schedule starts from this."""

from __future__ import annotations

from staged.ir.dtypes import FLOAT16
from staged.ir.index import ZERO, Axis, Index, ceil_div, volume
from staged.lower.loops import Value
from staged.lower.numerics import formats
from staged.lower.schedules.evaluation import Lanes, Writer, positions_of


class Contraction:
    """The depth is `segments` runs along the axis `run`: for a convolution, taps of channels."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self.builder = writer, writer.builder
        self.batch, self.rows, self.columns = writer.kernel.axes
        assert writer.kernel.panel is not None
        self.panel, self.pairs, _ = writer.kernel.panel
        self.panels = ceil_div(self.columns.size, self.panel)
        (self._total,) = writer.kernel.reductions
        self.dtype = self._total.dtype
        *self._outer_depth, self.run = self._total.bound
        self.segments = volume(self._outer_depth)
        self.depth = self.segments * self.run.size
        self.lhs, rhs = self._total.args[0].args
        rhs = rhs.args[0] if rhs.op == "convert" else rhs
        self.packed, self._packed_dtype = writer.buffers[rhs.detail], rhs.dtype
        assert rhs.index is not None
        self._packed_start = rhs.index.substitute(
            dict.fromkeys([self.columns, *self._total.bound], ZERO)
        )
        self.widens_in_software = rhs.dtype == FLOAT16 and self.packed.dtype != FLOAT16

    @property
    def has_contiguous_rows(self) -> bool:
        """Whether the left operand can be read where it lies, with no padding or widening."""
        stored = self.lhs.args[0] if self.pairs else self.lhs
        index = stored.index if stored.op == "load" and self.segments == 1 else None
        return index is not None and index.stride(self.run) == 1

    def left(self, batch: Index, row: Index, segment: Index, at: Index, lanes: Lanes) -> Value:
        """The left operand, padded and widened. Rows past the last repeat it."""
        positions: dict[Axis, Index] = {
            self.batch: batch,
            self.rows: row.clamp(0, self.rows.size - 1),
            self.run: at,
            **positions_of(self._outer_depth, segment),
        }
        return self._writer.at(positions, lanes).value(self.lhs)

    def prefetch_left(self, batch: Index, row: Index, at: Index) -> None:
        """Where narrow rows lie evenly in memory, and so have addresses that cost little."""
        stored = self.lhs.args[0] if self.lhs.op == "convert" else self.lhs
        index = stored.index if stored.op == "load" and self.segments == 1 else None
        if index is not None and index.stride(self.run) == 1 and index.stride(self.rows):
            index = index.substitute({self.batch: batch, self.rows: row, self.run: at})
            self.builder.prefetch(self._writer.buffers[stored.detail], index)

    def left_at(self, row: Index, depth: Index, lanes: Lanes) -> Value:
        """The same, at a place along the whole depth."""
        positions = {self.batch: ZERO, self.rows: row, **positions_of(self._total.bound, depth)}
        return self._writer.at(positions, lanes).value(self.lhs)

    def packed_offset(self, batch: Index, panel: Index, depth: Index) -> Index:
        start = self._packed_start.substitute({self.batch: batch})
        return start + (panel * self.depth + depth) * self.panel

    def left_pair(self, batch: Index, row: Index, at: Index) -> Value:
        """Two elements of a contiguous row."""
        stored, row = self.lhs.args[0], row.clamp(0, self.rows.size - 1)
        assert stored.index is not None
        index = stored.index.substitute({self.batch: batch, self.rows: row, self.run: at})
        return self.builder.load_pairs(self._writer.buffers[stored.detail], index)

    def right(self, offset: Index, lanes: int) -> list[Value]:
        """One row of a panel, widened, as vectors. With `pairs`, two rows as they are."""
        if self.pairs:
            starts = range(0, 2 * self.panel, 2 * lanes)
            return [self.builder.load_pairs(self.packed, offset + at, lanes) for at in starts]
        return [self.right_vector(offset + at, lanes) for at in range(0, self.panel, lanes)]

    def right_vector(self, offset: Index, lanes: int) -> Value:
        return formats.decoded(self.builder.load(self.packed, offset, lanes), self._packed_dtype)

    def finish(self, batch: Index, row: Index, column: Index, lanes: Lanes, total: Value) -> None:
        """Runs the epilogue on finished sums."""
        point = self._writer.at({self.batch: batch, self.rows: row, self.columns: column}, lanes)
        point.provide(self._total, total)
        point.store_results()
