"""Pointwise kernels that read across their results' rows: square blocks, turned in registers."""

from __future__ import annotations

from functools import partial

from staged.ir.dtypes import BOOL
from staged.ir.index import ZERO, Axis, Index, ceil_div, unravel, volume
from staged.ir.scalar import Expr
from staged.lower.builder import Builder
from staged.lower.kernel import Kernel
from staged.lower.loops import Memory, Value, register_dtype
from staged.lower.schedules.evaluation import Lanes, Point, Writer, positions_of

_WIDEST_STRIP = 256
_MOST_TURNED = 4


def crossing_loads(kernel: Kernel, lanes: int) -> tuple[Axis, list[Expr]] | None:
    """An outer axis along which some loads are contiguous, though not along the last."""
    if kernel.reductions or len(kernel.axes) < 2 or kernel.axes[-1].size < lanes:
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
        if loads and axis.size >= lanes:
            return axis, loads[:_MOST_TURNED]
    return None


def _turned(builder: Builder, vectors: list[Value]) -> list[Value]:
    """Interleaving the halves, once for each bit of the width, transposes a square."""
    width, half = len(vectors), len(vectors) // 2
    orders = [tuple(start + k // 2 + k % 2 * width for k in range(width)) for start in (0, half)]
    for _ in range(width.bit_length() - 1):
        vectors = [
            builder.emit("shuffle", a.dtype, width, a, b, detail=order)
            for a, b in zip(vectors[:half], vectors[half:], strict=True)
            for order in orders
        ]
    return vectors


def transposing(writer: Writer) -> None:
    """A task turns a strip of each crossing load into scratch, and then sweeps the strip's rows."""
    kernel, builder, width = writer.kernel, writer.builder, writer.machine.lanes
    found = crossing_loads(kernel, width)
    assert found is not None
    (cross, loads), last, lanes = found, kernel.axes[-1], Lanes(width, width)
    outer = [axis for axis in kernel.axes[:-1] if axis != cross]
    # Blocks at the far edges move back and overlap, which keeps all of them whole.
    span = min(_WIDEST_STRIP, last.size)
    strips = {expr: builder.scratch(register_dtype(expr.dtype), width * span) for expr in loads}
    grid = volume(outer), ceil_div(last.size, span), ceil_div(cross.size, width)

    def strip(number: Index) -> None:
        others, across, down = unravel(number, grid)
        top, left = (
            (down * width).clamp(0, cross.size - width),
            (across * span).clamp(0, last.size - span),
        )
        positions = positions_of(outer, others)

        def turn(block: Index) -> None:
            first = (block * width).clamp(0, span - width)
            points = [
                writer.at(
                    {**positions, cross: top + lanes.axis.index, last: left + first + k}, lanes
                )
                for k in range(width)
            ]
            for expr, memory in strips.items():
                for row, vector in enumerate(_turned(builder, [p.value(expr) for p in points])):
                    builder.store(memory, first + row * span, vector)

        def sweep(row: Index) -> None:
            def from_strip(memory: Memory, point: Point) -> Value:
                return point.read(memory, row * span + point.positions[last] - left)

            def store(column: Index, lanes: Lanes) -> None:
                point = writer.at({**positions, cross: top + row, last: left + column}, lanes)
                for expr, memory in strips.items():
                    point.provided[expr] = partial(from_strip, memory)
                point.store_results()

            writer.sweep(span, ZERO, ceil_div(span, width) * width, width, store)

        builder.loop(ceil_div(span, width), turn)
        builder.loop(width, sweep)

    writer.in_tasks(grid[0] * grid[1] * grid[2], writer.machine.grain // (width * span), strip)
