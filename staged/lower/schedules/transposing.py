"""Pointwise kernels that read across their results' rows: square blocks, turned in registers."""

from __future__ import annotations

from functools import partial

from staged.ir.dtypes import BOOL
from staged.ir.index import ZERO, Axis, Index, unravel, volume
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div, maximum, minimum, most
from staged.lower.builder import Builder, Lanes
from staged.lower.kernel import Kernel, positions_of
from staged.lower.loops import Memory, Opcode, register_dtype
from staged.lower.schedules.evaluation import Point, Writer
from staged.lower.values import Value

_WIDEST_STRIP = 256
_MOST_TURNED = 4


def crossing_loads(kernel: Kernel, lanes: int) -> tuple[Axis, list[Expr]] | None:
    """An outer axis, and the loads that are contiguous along it but not along the last axis."""
    if kernel.reductions or len(kernel.axes) < 2 or most(kernel.axes[-1].size) < lanes:
        return None
    *outer, last = kernel.axes
    for axis in reversed(outer):
        loads = [
            expr
            for expr in kernel.exprs
            if expr.op == "load" and expr.index is not None and expr.dtype != BOOL
            if expr.index.stride(axis) == 1 and expr.index.stride(last) not in (0, 1)
            if expr.free_axes <= set(kernel.axes)
        ]
        if loads and most(axis.size) >= lanes:
            return axis, loads[:_MOST_TURNED]
    return None


def turned(builder: Builder, vectors: list[Value]) -> list[Value]:
    """Transposes a square of vectors, by interleaving its halves once for each bit of its width."""
    width, half = len(vectors), len(vectors) // 2
    orders = [tuple(start + k // 2 + k % 2 * width for k in range(width)) for start in (0, half)]
    for _ in range(width.bit_length() - 1):
        vectors = [
            builder.emit(Opcode.SHUFFLE, a.dtype, width, a, b, detail=order)
            for a, b in zip(vectors[:half], vectors[half:], strict=True)
            for order in orders
        ]
    return vectors


def transposing(writer: Writer) -> None:
    """Each task transposes a strip of each crossing load into scratch, then computes its rows."""
    kernel, builder, width = writer.kernel, writer.builder, writer.machine.lanes
    found = crossing_loads(kernel, width)
    assert found is not None
    (cross, loads), last = found, kernel.axes[-1]
    lanes = Lanes(width, maximum(minimum(width, cross.size), 1))
    outer = [axis for axis in kernel.axes[:-1] if axis != cross]
    # Blocks at the far edges move back and overlap, which keeps all of them whole.
    span = maximum(minimum(_WIDEST_STRIP, last.size), 1)
    pitch = most(span)
    strips = {expr: builder.scratch(register_dtype(expr.dtype), width * pitch) for expr in loads}
    grid = volume(outer), ceil_div(last.size, _WIDEST_STRIP), ceil_div(cross.size, width)

    def strip(number: Index) -> None:
        others, across, down = unravel(number, grid)
        top = (down * width).clamp(0, maximum(cross.size - width, 0))
        left = (across * span).clamp(0, maximum(last.size - span, 0))
        positions = positions_of(outer, others)

        def turn(block: Index) -> None:
            first = (block * width).clamp(0, maximum(span - width, 0))
            column = {**positions, cross: top + lanes.axis.index}
            places = (left + first + minimum(k, span - 1) for k in range(width))
            points = [writer.at({**column, last: place}, lanes) for place in places]
            for expr, memory in strips.items():
                for row, vector in enumerate(turned(builder, [p.value(expr) for p in points])):
                    builder.store(memory, first + row * pitch, vector)

        def sweep(row: Index) -> None:
            def from_strip(memory: Memory, point: Point) -> Value:
                return builder.read(memory, row * pitch + point.positions[last] - left, point.lanes)

            def store(column: Index, lanes: Lanes) -> None:
                point = writer.at({**positions, cross: top + row, last: left + column}, lanes)
                for expr, memory in strips.items():
                    point.provided[expr] = partial(from_strip, memory)
                point.store_results()

            writer.sweep(span, ZERO, span, width, store)

        builder.loop(ceil_div(span, width), turn)
        builder.loop(lanes.active, sweep)

    writer.in_tasks(grid[0] * grid[1] * grid[2], writer.machine.grain // (width * span), strip)
