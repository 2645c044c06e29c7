"""The schedules that every target shares: plain, pointwise, rows and ordered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from staged.ir import scalar
from staged.ir.index import ZERO, Axis, Clamp, Index, ravel, unravel, volume
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div, maximum, minimum, most, round_up, varies
from staged.lower.builder import Lanes
from staged.lower.kernel import Kernel, positions_of, reindexed
from staged.lower.loops import register_dtype
from staged.lower.numerics import formats, operations
from staged.lower.schedules.edges import interiors, runs_along
from staged.lower.schedules.evaluation import Machine, Point, Schedule, Writer
from staged.lower.schedules.fourier import fourier
from staged.lower.schedules.mixing import mixing
from staged.lower.schedules.sorting import sorting
from staged.lower.schedules.transposing import crossing_loads, transposing
from staged.lower.schedules.windows import sliding, suits_sliding
from staged.lower.values import Value
from staged.ops.elementwise import COSTS

_WORTH_KEEPING = 8  # The cost from which a value is kept in scratch, and not computed again.
_LONG_COLUMN = 32  # In terms of a reduction.
_STRETCH = 32  # In vectors.
_MOST_EXPRS_TO_WIDEN = 32  # The longest body that takes several vectors at once.


def plain(writer: Writer) -> None:
    """One task for each result. It takes any kernel, whatever its shape."""
    axes = writer.kernel.axes + writer.kernel.inner
    writer.at(positions_of(axes, writer.builder.tasks(volume(axes)))).store_results()


def pointwise(writer: Writer, body: Callable[[Point], None] = Point.store_results) -> None:
    """Vectors along the last axis. Any reduction runs in every lane by itself."""
    kernel, machine, builder = writer.kernel, writer.machine, writer.builder
    *outer, last = kernel.axes
    width = machine.lanes_for(last.size) * _vectors_at_once(kernel, machine)
    grain = maximum(machine.grain // _work(kernel), 1)
    # Padding is read lane by lane, so vectors that are clear of it get code of their own.
    regions = interiors(kernel, width) if machine.is_simd else {}
    # In a long row, one test serves a whole stretch of them.
    has_stretches = bool(regions and runs_along(kernel, 8 * _STRETCH * width))
    longest = minimum(grain, _STRETCH * width) if has_stretches else grain
    span = round_up(minimum(longest, last.size), width)
    parts = ceil_div(last.size, round_up(longest, width))

    def are_clear(positions: Mapping[Axis, Index], edges: Iterable[Clamp], count: int) -> Value:
        """Whether that many points are, from these positions along the last axis."""
        room = {
            edge: edge.high - edge.low + 1 - (count - 1) * (last in edge.axes) for edge in edges
        }
        return builder.all_of(
            *(builder.within(x.inner.substitute(positions) - x.low, room[x]) for x in room)
        )

    def piece(number: Index) -> None:
        row, part = unravel(number, (volume(outer), parts))
        positions = positions_of(outer, row)

        def store(position: Index, lanes: Lanes) -> None:
            point, is_left = writer.at({**positions, last: position}, lanes), builder.all_of()
            for edges, simpler in regions.items() if lanes.active == width else ():
                inside = are_clear({**positions, last: lanes.pick(position, 0)}, edges, width)
                with builder.when(builder.all_of(is_left, inside)):
                    body(replace(writer, kernel=simpler).at(point.positions, lanes))
                is_left = builder.all_of(is_left, ~inside)
            with builder.when(is_left):
                body(point)

        is_mixed = builder.all_of()
        if has_stretches:
            edges, simpler = next(iter(regions.items()))
            clear = replace(writer, kernel=simpler)
            is_mixed = ~are_clear({**positions, last: part * span}, edges, span)
            with builder.when(~is_mixed):
                writer.sweep(
                    last.size, part * span, span, width,
                    lambda at, lanes: body(clear.at({**positions, last: at}, lanes)),
                )  # fmt: skip
        with builder.when(is_mixed):
            writer.sweep(last.size, part * span, span, width, store)

    writer.in_tasks(volume(outer) * parts, grain // span, piece)


def _across_rows(writer: Writer) -> None:
    """`pointwise` on the last two axes as one. What is not contiguous is read lane by lane."""
    *outer, rows, last = writer.kernel.axes
    both = Axis("both", rows.size * last.size)
    merged = reindexed(writer.kernel, positions_of((rows, last), both.index))
    pointwise(replace(writer, kernel=replace(merged, axes=(*outer, both))))


def rows(writer: Writer) -> None:
    """Each row's reductions in turn, and then its results, with vectors along the row."""
    kernel, machine, builder = writer.kernel, writer.machine, writer.builder
    kept = _worth_keeping(kernel) if most(volume(kernel.inner)) <= machine.row_cache else set()
    in_row = ravel([axis.index for axis in kernel.inner], [axis.size for axis in kernel.inner])

    def place(point: Point) -> tuple[Index, Lanes]:
        return in_row.substitute(point.positions), point.lanes

    def keep(row: Point, expr: Expr) -> None:
        memory = builder.scratch(register_dtype(expr.dtype), volume(kernel.inner))
        along(row, lambda point: builder.write(memory, *place(point), point.value(expr)))
        row.provided[expr] = lambda point: builder.read(memory, *place(point))

    def along(row: Point, body: Callable[[Point], None]) -> None:
        *outer, last = kernel.inner
        size, width = last.size, machine.lanes_for(last.size)

        def line(number: Index) -> None:
            head = row.moved(positions_of(outer, number))
            writer.sweep(size, ZERO, size, width, lambda at, its: body(head.moved({last: at}, its)))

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
    memory, axes, inner = writer.buffers[store.buffer], kernel.axes, kernel.inner

    def update(point: Point) -> None:
        position = point.value(wanted)
        last = writer.last_position(axis, position)
        with builder.when((position >= 0) & (position <= last)):
            position = formats.converted(position, wanted.dtype, builder.index_dtype, half)
            point = point.moved({axis: builder.as_index(position, axis.size)})
            value = point.value(new)
            if (combiner := store.value.detail) is not None:
                value = operations.apply(combiner, (point.value(old), value), new.dtype, half)
            value = formats.encoded(value, new.dtype, memory.dtype, half)
            builder.write(memory, store.index.substitute(point.positions), point.lanes, value)

    def in_order(point: Point) -> None:
        builder.loop(volume(inner), lambda at: update(point.moved(positions_of(inner, at))))

    if axes and axes[-1] not in wanted.free_axes:
        pointwise(writer, in_order)
    else:
        grain = writer.machine.grain // _work(kernel)
        writer.in_tasks(volume(axes), grain, lambda at: in_order(writer.at(positions_of(axes, at))))


def choose(kernel: Kernel, machine: Machine) -> Schedule:
    if kernel.is_update:
        return ordered
    if kernel.line_op:
        return sorting if kernel.line_op == "sorted" else fourier
    if kernel.mixes:
        return mixing
    if kernel.inner or (kernel.reductions and _reads_along_reductions(kernel, machine.lanes)):
        return rows
    if machine.is_simd and crossing_loads(kernel, machine.lanes):
        return transposing
    if machine.is_simd and suits_sliding(kernel):
        return sliding
    if machine.is_simd and _is_costly_and_narrow(kernel, machine.lanes):
        return _across_rows
    return pointwise if kernel.axes else plain


def _reads_along_reductions(kernel: Kernel, lanes: int) -> bool:
    """Whether more memory is contiguous along the reduced axes than along the results."""
    if not kernel.axes:
        return True
    balance = 0
    for reduction in kernel.reductions:
        for expr in scalar.walk(reduction.args):
            if expr.op == "load" and expr.index is not None:
                # A window runs along both, and along the results needs no sum across lanes.
                for sign, axis in ((1, reduction.bound[-1]), (-1, kernel.axes[-1])):
                    if expr.index.stride(axis) == 1 and 2 * most(axis.size) >= lanes:
                        balance += sign * most(kernel.buffers[expr.detail].size)
                        slides = sign < 0 and expr.index.stride(reduction.bound[-1]) == 1
                        balance -= slides * most(axis.size)
    return balance > 0


def _is_costly_and_narrow(kernel: Kernel, lanes: int) -> bool:
    """Whether most lanes would be idle, in arithmetic that costs more than filling them."""
    if len(kernel.axes) < 2 or kernel.reductions or kernel.watched:
        return False
    size, cost = kernel.axes[-1].size, sum(COSTS.get(expr.op, 0) for expr in kernel.exprs)
    return not varies(size) and 2 * size <= lanes and cost >= 2 * lanes


def _vectors_at_once(kernel: Kernel, machine: Machine) -> int:
    """A long reduction down columns takes several cache lines from each row that it visits."""
    last, indices = kernel.axes[-1], [expr.index for expr in kernel.exprs if expr.index]
    indices += [store.index for store in kernel.stores]
    if (
        not machine.is_simd
        or kernel.is_update
        or most(_work(kernel)) < _LONG_COLUMN
        or len(kernel.exprs) > _MOST_EXPRS_TO_WIDEN
        or any(index.stride(last) not in (0, 1) for index in indices)
        or any(expr.op == "lookup" for expr in kernel.exprs)
    ):
        return 1
    return max(n for n in (1, 2, 4, 8) if n == 1 or n * machine.lanes <= most(last.size))


def _work(kernel: Kernel) -> int:
    """About how many elements are visited at each point of the kernel's axes."""
    return maximum(volume(kernel.inner) + sum(volume(e.bound) for e in kernel.reductions), 1)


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
