"""Sorts each row in scratch, by a bitonic network: the same steps whatever the data."""

from __future__ import annotations

from collections.abc import Callable

from staged.ir import dtypes
from staged.ir.dtypes import INT32
from staged.ir.index import Index, volume
from staged.ir.sizes import doublings
from staged.lower.kernel import positions_of
from staged.lower.loops import register_dtype
from staged.lower.numerics.bits import is_nan
from staged.lower.schedules.evaluation import Writer
from staged.lower.values import Value

_STEPS_PER_ELEMENT = 32


def sorting(writer: Writer) -> None:
    *outer, last = writer.kernel.axes
    per_task = writer.machine.grain // (_STEPS_PER_ELEMENT * last.size)
    writer.in_tasks(volume(outer), per_task, lambda row: sort_row(writer, row, writer.builder.loop))


def _precedes(a: Value, b: Value) -> Value:
    return (a < b) | (is_nan(b) & ~is_nan(a)) if dtypes.is_float(a.dtype) else a < b


def sort_row(
    writer: Writer, number: Index, deal: Callable[[int, Callable[[Index], None]], None]
) -> None:
    """Sorts one row. `deal(count, body)` runs `body` for each item: in a loop, or by a team."""
    builder, (*outer, last) = writer.builder, writer.kernel.axes
    (order,) = (expr for expr in writer.kernel.exprs if expr.op == "order")
    row, needed = writer.at(positions_of(outer, number)), doublings(last.size)
    levels, pairs = sum(needed), 1 + sum(2**bit * flag for bit, flag in enumerate(needed[1:]))
    keys, places = (
        builder.scratch(dtype, last.size, is_shared=bool(builder.workgroup))
        for dtype in (register_dtype(order.args[0].dtype), INT32)
    )

    def each(count: int, body: Callable[[Index], None]) -> None:
        deal(count, body)
        if builder.workgroup:
            builder.barrier()

    def load(at: Index) -> None:
        builder.store(keys, at, row.moved({order.bound[0]: at}).value(order.args[0]))
        builder.store(places, at, builder.value_of(at).convert(INT32))

    def exchange(low: Value, high: Value) -> None:
        ends = [builder.as_index(end, last.size) for end in (low, high)]
        (a, b), (from_a, from_b) = ([builder.load(m, at) for at in ends] for m in (keys, places))
        first, second = (a, b) if order.detail else (b, a)
        swaps = _precedes(first, second) | (~_precedes(second, first) & (from_b < from_a))
        for memory, pair in (keys, (a, b)), (places, (from_a, from_b)):
            builder.store(memory, ends[0], swaps.select(*pair[::-1]))
            builder.store(memory, ends[1], swaps.select(*pair))

    def step(level: Index, within: Index) -> None:
        """One layer of the network. Pairs always sort upwards, so the row needs no padding."""
        half = builder.constant(1, builder.index_dtype) << builder.value_of(level - within)
        mask = builder.value_of(within).eq(0).select(half * 2 - 1, half)

        def compare(pair: Index) -> None:
            low = builder.value_of(pair) + (builder.value_of(pair) & -half)
            with builder.when((low ^ mask) < builder.value_of(last.size)):
                exchange(low, low ^ mask)

        each(pairs, compare)

    def store(at: Index) -> None:
        point = row.moved({last: at})
        point.provide(order, builder.load(places, at))
        point.store_results()

    each(last.size, load)
    builder.loop(levels, lambda level: builder.loop(level + 1, lambda within: step(level, within)))
    deal(last.size, store)
