"""The schedules that every target shares: plain, pointwise, rows and ordered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from staged.ir import dtypes, scalar
from staged.ir.index import ZERO, Clamp, Index, ceil_div, ravel, unravel, volume
from staged.ir.scalar import Expr
from staged.lower.kernel import Kernel
from staged.lower.loops import register_dtype
from staged.lower.numerics import formats, operations
from staged.lower.schedules.evaluation import Lanes, Machine, Point, Schedule, Writer, positions_of
from staged.lower.schedules.sorting import sorting
from staged.lower.schedules.transposing import crossing_loads, transposing
from staged.ops.elementwise import COSTS

_WORTH_KEEPING = 8
_LONG_COLUMN = 32


def plain(writer: Writer) -> None:
    """One task for each result. It takes any kernel, whatever its shape."""
    axes = writer.kernel.axes + writer.kernel.inner
    writer.at(positions_of(axes, writer.builder.tasks(volume(axes)))).store_results()


def pointwise(writer: Writer, body: Callable[[Point], None] = Point.store_results) -> None:
    """Vectors along the last axis. Any reduction runs in every lane by itself."""
    kernel, machine = writer.kernel, writer.machine
    *outer, last = kernel.axes
    width = machine.lanes_for(last.size) * _vectors_at_once(kernel, machine)
    grain = max(machine.grain // _work(kernel), 1)
    span = ceil_div(min(grain, last.size), width) * width
    parts = ceil_div(last.size, span)
    # Padding is read lane by lane, so vectors that are clear of it get code of their own.
    edge = _only_edge(kernel, width) if machine.is_simd else None
    interior = writer if edge is None else replace(writer, kernel=_clear_of(kernel, edge))

    def piece(number: Index) -> None:
        row, part = unravel(number, (volume(outer), parts))
        positions = positions_of(outer, row)

        def store(position: Index, lanes: Lanes) -> None:
            point = writer.at({**positions, last: position}, lanes)
            if edge is None or lanes.active < width:
                body(point)
                return
            along = edge.inner.substitute(point.positions) - edge.low
            inside = writer.builder.within(
                point.in_lane(along, 0), edge.high - edge.low + 2 - width
            )
            with writer.builder.when(inside):
                body(interior.at(point.positions, lanes))
            with writer.builder.when(~inside):
                body(point)

        writer.sweep(last.size, part * span, span, width, store)

    writer.in_tasks(volume(outer) * parts, grain // span, piece)


def rows(writer: Writer) -> None:
    """Each row's reductions in turn, and then its results, with vectors along the row."""
    kernel, machine, builder = writer.kernel, writer.machine, writer.builder
    kept = _worth_keeping(kernel) if volume(kernel.inner) <= machine.row_cache else set()
    in_row = ravel([axis.index for axis in kernel.inner], [axis.size for axis in kernel.inner])

    def keep(row: Point, expr: Expr) -> None:
        memory = builder.scratch(register_dtype(expr.dtype), volume(kernel.inner))
        along(row, lambda at: at.write(memory, in_row.substitute(at.positions), at.value(expr)))
        row.provided[expr] = lambda at: at.read(memory, in_row.substitute(at.positions))

    def along(row: Point, body: Callable[[Point], None]) -> None:
        *outer, last = kernel.inner
        width = machine.lanes_for(last.size)

        def line(number: Index) -> None:
            start = row.moved(positions_of(outer, number))
            span = ceil_div(last.size, width) * width
            writer.sweep(
                last.size, ZERO, span, width, lambda at, lanes: body(start.moved({last: at}, lanes))
            )

        builder.loop(volume(outer), line)

    def one_row(number: Index) -> None:
        row = writer.at(positions_of(kernel.axes, number))
        for expr in kernel.exprs:
            if expr.op == "reduce":
                row.provide(expr, row.value(expr))
            elif expr in kept:
                keep(row, expr)
        if kernel.inner:
            along(row, Point.store_results)
        else:
            row.store_results()

    writer.in_tasks(volume(kernel.axes), machine.grain // _work(kernel), one_row)


def ordered(writer: Writer) -> None:
    """Updates a buffer in place. Those that may meet run in order, so there are no atomics."""
    kernel, builder, half = writer.kernel, writer.builder, writer.machine.half
    (store,) = kernel.stores
    (wanted, new, old), (axis,) = store.value.args, store.value.bound
    memory = writer.buffers[store.buffer]

    def update(point: Point) -> None:
        position = point.value(wanted)
        last = min(axis.size - 1, dtypes.extremes(position.dtype)[1])
        with builder.when((position >= 0) & (position <= last)):
            position = formats.converted(position, wanted.dtype, builder.index_dtype, half)
            point = point.moved({axis: builder.as_index(position, axis.size)})
            value = point.value(new)
            if store.value.detail is not None:
                value = operations.apply(
                    store.value.detail, (point.value(old), value), new.dtype, half
                )
            value = formats.encoded(value, new.dtype, memory.dtype)
            point.write(memory, store.index.substitute(point.positions), value)

    def in_order(point: Point) -> None:
        builder.loop(
            volume(kernel.inner), lambda at: update(point.moved(positions_of(kernel.inner, at)))
        )

    if kernel.axes and kernel.axes[-1] not in wanted.free_axes:
        pointwise(writer, in_order)
    else:
        grain = writer.machine.grain // _work(kernel)
        writer.in_tasks(
            volume(kernel.axes),
            grain,
            lambda at: in_order(writer.at(positions_of(kernel.axes, at))),
        )


def choose(kernel: Kernel, machine: Machine) -> Schedule:
    if kernel.is_update:
        return ordered
    if kernel.is_sort:
        return sorting
    if kernel.inner or (kernel.reductions and _reads_along_reductions(kernel, machine.lanes)):
        return rows
    if machine.is_simd and crossing_loads(kernel, machine.lanes):
        return transposing
    return pointwise if kernel.axes else plain


def _reads_along_reductions(kernel: Kernel, lanes: int) -> bool:
    """Whether more memory is contiguous along the reduced axes than along the results."""
    if not kernel.axes:
        return True
    balance = 0
    for reduction in kernel.reductions:
        for expr in scalar.walk(reduction.args):
            if expr.op == "load" and expr.index is not None:
                for sign, axis in ((1, reduction.bound[-1]), (-1, kernel.axes[-1])):
                    if expr.index.stride(axis) == 1 and 2 * axis.size >= lanes:
                        balance += sign * kernel.buffers[expr.detail].size
    return balance > 0


def _only_edge(kernel: Kernel, width: int) -> Clamp | None:
    """The one clamp along the last axis, if there is only one and whole vectors fit within it."""
    atoms = {atom for expr in kernel.exprs if expr.index for atom, _ in expr.index.terms}
    edges = [a for a in atoms if isinstance(a, Clamp) and kernel.axes[-1] in a.axes]
    if len(edges) != 1 or width == 1 or any(expr.bound for expr in kernel.exprs):
        return None
    (edge,) = edges
    return (
        edge if edge.inner.stride(kernel.axes[-1]) == 1 and edge.high - edge.low >= width else None
    )


def _clear_of(kernel: Kernel, edge: Clamp) -> Kernel:
    """The kernel as it is where the clamp has no effect."""
    rebuilt: dict[Expr, Expr] = {}
    for expr in kernel.exprs:
        index, args = expr.index, [rebuilt[arg] for arg in expr.args]
        if index is not None and (factor := dict(index.terms).get(edge)):
            index += (edge.inner - Index([(edge, 1)])) * factor
        rebuilt[expr] = scalar.make(expr.op, expr.dtype, *args, index=index, detail=expr.detail)
        if expr.op == "within" and index == edge.inner and 0 <= edge.low <= edge.high < expr.detail:
            rebuilt[expr] = scalar.constant(True, dtypes.BOOL)
    return replace(kernel, stores=tuple(replace(s, value=rebuilt[s.value]) for s in kernel.stores))


def _vectors_at_once(kernel: Kernel, machine: Machine) -> int:
    """A long reduction down columns takes several cache lines from each row that it visits."""
    last, indices = kernel.axes[-1], [expr.index for expr in kernel.exprs if expr.index]
    indices += [store.index for store in kernel.stores]
    if (
        not machine.is_simd
        or kernel.is_update
        or _work(kernel) < _LONG_COLUMN
        or len(kernel.exprs) > _LONG_COLUMN
        or any(index.stride(last) not in (0, 1) for index in indices)
        or any(expr.op == "lookup" for expr in kernel.exprs)
    ):
        return 1
    return max(n for n in (1, 2, 4, 8) if n == 1 or n * machine.lanes <= last.size)


def _work(kernel: Kernel) -> int:
    """About how many elements are visited at each point of the kernel's axes."""
    return volume(kernel.inner) + sum(volume(expr.bound) for expr in kernel.reductions)


def _worth_keeping(kernel: Kernel) -> set[Expr]:
    """Costly values that more than one pass over the row needs, such as softmax's exponentials."""
    passes: Counter[Expr] = Counter()
    for roots in [*(expr.args for expr in kernel.reductions), [s.value for s in kernel.stores]]:
        reached, stack = set(), list(roots)
        while stack:
            expr = stack.pop()
            if expr not in reached and expr.op not in ("reduce", "lookup"):
                reached.add(expr)
                stack += expr.args
        passes.update(reached)
    return {
        expr
        for expr, count in passes.items()
        if count > 1
        and COSTS.get(expr.op, 0) >= _WORTH_KEEPING
        and set(kernel.inner) <= expr.free_axes <= {*kernel.axes, *kernel.inner}
        and kernel.inner
    }
