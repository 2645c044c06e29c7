"""Matrix products and implicit-GEMM convolution for Vulkan: one register tile per invocation."""

from __future__ import annotations

from staged.ir.index import Index, ceil_div, unravel
from staged.lower.loops import Value
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Lanes, Writer

_LANES = 4
_TILE_ROWS = 8
_TILE_COLUMNS = 8


def panel_width(columns: int) -> int:
    return min(_TILE_COLUMNS, ceil_div(columns, _LANES) * _LANES)


def contraction(writer: Writer) -> None:
    builder, product = writer.builder, Contraction(writer)
    tiles = ceil_div(product.rows.size, _TILE_ROWS)
    rows, vectors = ceil_div(product.rows.size, tiles), product.panel // _LANES
    grid = product.batch.size, tiles, product.panels
    batch, tile, panel = unravel(builder.tasks(grid[0] * grid[1] * grid[2]), grid)
    width = writer.machine.lanes_for(product.run.size)
    along_depth = Lanes(width, width)

    def segment(number: Index, sums: list[Value]) -> list[Value]:
        def step(trip: Index, sums: list[Value]) -> list[Value]:
            at = trip * width + along_depth.axis.index
            left = [
                product.left(batch, tile * rows + r, number, at, along_depth) for r in range(rows)
            ]
            for lane in range(width):
                depth = number * product.run.size + trip * width + lane
                right = product.right(product.packed_offset(batch, panel, depth), _LANES)
                sums = [
                    left[at // vectors].lane(lane).mul_add(right[at % vectors], total)
                    for at, total in enumerate(sums)
                ]
            return sums

        return builder.fold(product.run.size // width, sums, step)

    zeros = [builder.constant(0, product.dtype, _LANES)] * (rows * vectors)
    sums = builder.fold(product.segments, zeros, segment)

    # Through scratch, so that the epilogue is written once and not for each of the sums.
    finished = builder.scratch(product.dtype, rows * product.panel)
    for at, total in enumerate(sums):
        builder.store(finished, Index((), at * _LANES), total)

    def finish_row(row: Index) -> None:
        def finish(column: Index, lanes: Lanes) -> None:
            place = (row - panel) * product.panel + column
            total = writer.at({}, lanes).read(finished, place)
            product.finish(batch, tile * rows + row, column, lanes, total)

        width = writer.machine.lanes_for(product.columns.size)
        writer.sweep(product.columns.size, panel * product.panel, product.panel, width, finish)

    builder.loop((product.rows.size - tile * rows).clamp(1, rows), finish_row)
