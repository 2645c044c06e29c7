"""Products whose left operand is passed around a subgroup, so that each element is loaded once."""

from __future__ import annotations

from dataclasses import dataclass

from staged.ir.dtypes import INT32
from staged.ir.index import Index, unravel
from staged.ir.sizes import ceil_div, most
from staged.lower.builder import Lanes
from staged.lower.loops import Opcode
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Writer
from staged.lower.schedules.gpu.quads import LANES, Quad, in_scratch
from staged.lower.values import Value


@dataclass(frozen=True)
class SubgroupTile:
    """The schedule in which a subgroup of `size` has `rows`, and each invocation four columns."""

    rows: int
    size: int

    def __call__(self, writer: Writer) -> None:
        builder, product, size = writer.builder, Contraction(writer), self.size
        across = ceil_div(product.columns.size, size * LANES)
        grid = product.batch.size, ceil_div(product.rows.size, self.rows), across
        batch, down, right = unravel(builder.workgroups(grid[0] * grid[1] * grid[2], size), grid)
        rank = builder.as_index(builder.emit(Opcode.RANK, INT32, 1), size)
        # Every product is written as if its last tile were partial, so that more share a shader.
        top = builder.as_index(builder.value_of(down * self.rows), most(product.rows.size) + 1)
        column = (right * size + rank) * LANES
        panel, vector = column // product.width, column % product.width // LANES

        def add(quad: Quad, sums: list[Value]) -> list[Value]:
            own = [quad.left(batch, top + first + rank) for first in range(0, self.rows, size)]
            vectors = [quad.right(batch, panel, lane, vector) for lane in range(LANES)]
            for row in range(self.rows):
                for x, right in zip(own[row // size], vectors, strict=True):
                    left = builder.emit_here(Opcode.BROADCAST, x, x, detail=row % size)
                    sums[row] = product.multiply_add(left, right, sums[row])
            return sums

        def segment(number: Index, sums: list[Value]) -> list[Value]:
            quads = ceil_div(product.run.size, LANES)
            return builder.fold(quads, sums, lambda at, s: add(Quad(product, number, at), s))

        zeros = [builder.constant(0, product.dtype, LANES)] * self.rows
        sums = builder.fold(product.segments, zeros, segment)
        count = (product.rows.size - top).clamp(1, self.rows)
        finished = in_scratch(builder, sums)

        def finish(at: Index, lanes: Lanes) -> None:
            """The rows are innermost, so that what they share is loaded once."""

            def in_row(row: Index) -> None:
                place = row * LANES + (0 if lanes.width == LANES else at - column)
                product.finish(
                    batch, top + row, at, lanes, builder.load(finished, place, lanes.width)
                )

            builder.loop(count, in_row)

        columns = product.columns.size
        with builder.when(builder.within(column, columns)):
            writer.sweep(columns, column, LANES, writer.machine.lanes_for(columns), finish)
