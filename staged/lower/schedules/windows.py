"""Depthwise convolution and pooling: a few pixels at once, as their windows overlap.

The windows are written out, and the builder then makes one load of those that are equal.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from staged.ir import scalar
from staged.ir.index import ZERO, Axis, Index, unravel, volume
from staged.ir.sizes import ceil_div, least, maximum, most, varies
from staged.lower.builder import Lanes
from staged.lower.kernel import Kernel, positions_of
from staged.lower.schedules.edges import clear_of, edges_of
from staged.lower.schedules.evaluation import SMALL_WINDOW, Point, Writer
from staged.lower.values import Value

_PIXELS = 4
_MOST_TAPS, _MOST_TAPS_ON_A_PROCESSOR = 25, 49
_LONGEST_BODY = 24
_GRAINS = 8  # A tap takes far less time than an element that is read from memory.


def has_overlapping_windows(kernel: Kernel, most_taps: int = _MOST_TAPS) -> bool:
    if len(kernel.reductions) != 1 or len(kernel.axes) < 2:
        return False
    (total,), (along, last) = kernel.reductions, kernel.axes[-2:]
    body = scalar.walk(total.args)
    if varies(volume(total.bound)) or volume(total.bound) > most_taps or len(body) > _LONGEST_BODY:
        return False
    if any(e.bound or (e.index and e.index.stride(last) not in (0, 1)) for e in body):
        return False
    taps = [positions_of(total.bound, ZERO + at) for at in range(volume(total.bound))]
    reads = [
        (expr.detail, expr.index.substitute({**tap, along: along.index + shift}))
        for expr in body
        if expr.op == "load" and expr.index and set(total.bound) <= expr.free_axes
        for tap in taps
        for shift in range(2)
    ]
    return len(set(reads)) < len(reads)


def is_wide_enough(kernel: Kernel) -> bool:
    """For `windows`, which has no code for fewer pixels than it takes."""
    return not varies(size := kernel.axes[-2].size) or least(size) >= _PIXELS


def windows(writer: Writer) -> None:
    """For a GPU: an invocation takes one vector of channels."""
    *outer, along, last = writer.kernel.axes
    pixels, width = min(_PIXELS, least(along.size)), writer.machine.lanes_for(last.size)
    grid = volume(outer), ceil_div(along.size, pixels), ceil_div(last.size, width)
    line, block, vector = unravel(writer.builder.tasks(grid[0] * grid[1] * grid[2]), grid)
    first = (block * pixels).clamp(0, along.size - pixels)

    def compute(channel: Index, lanes: Lanes) -> None:
        start = writer.at({**positions_of(outer, line), along: first, last: channel}, lanes)
        _together(start, pixels, block * pixels, (along.size - block * pixels).clamp(1, pixels))

    writer.sweep(last.size, vector * width, width, width, compute)


def sliding(writer: Writer) -> None:
    """For a processor: pixels whose windows are clear of the padding get code that ignores it."""
    kernel, builder = writer.kernel, writer.builder
    (*outer, along, last), (total,) = kernel.axes, kernel.reductions
    edges = edges_of(kernel, total.bound)
    interior = replace(writer, kernel=functools.reduce(clear_of, edges, kernel))
    # Blocks are shifted, so that one starts at the first such pixel.
    leads = [
        ceil_div(x.low - x.inner.constant, step) for x in edges if (step := x.inner.stride(along))
    ]
    shift = -leads[0] % _PIXELS if leads else 0
    grid = volume(outer), ceil_div(along.size + shift, _PIXELS)
    width = writer.machine.lanes_for(last.size)

    def one_block(number: Index) -> None:
        line, block = unravel(number, grid)
        head, first = positions_of(outer, line), block * _PIXELS - shift
        corners = [
            {
                **head,
                along: first + at * (_PIXELS - 1),
                **{a: ZERO + at * (a.size - 1) for a in total.bound},
            }
            for at in (0, 1)
        ]
        tests = [builder.within(first, along.size - _PIXELS + 1)]
        tests += [
            builder.within(x.inner.substitute(corner) - x.low, x.high - x.low + 1)
            for x in edges
            for corner in corners
        ]

        def channels(its: Writer, pixel: Index, body: Callable[[Point], None]) -> None:
            point = its.at({**head, along: pixel})
            its.sweep(
                last.size, ZERO, last.size, width, lambda at, x: body(point.moved({last: at}, x))
            )

        def one_pixel(at: Index) -> None:
            with builder.when(builder.within(first + at, along.size)):
                channels(writer, (first + at).clamp(0, along.size - 1), Point.store_results)

        with builder.when(is_clear := functools.reduce(operator.and_, tests)):
            start = builder.as_index(builder.value_of(first), maximum(along.size - _PIXELS + 1, 1))
            channels(interior, start, lambda point: _together(point, _PIXELS, start, _PIXELS))
        with builder.when(~is_clear):
            if volume(total.bound) <= SMALL_WINDOW or not is_wide_enough(kernel):
                builder.loop(_PIXELS, one_pixel)
                return
            # One pixel's long chain of sums would take as long as all of theirs.
            own, stop = (x.clamp(0, along.size) for x in (first, first + _PIXELS))
            start, count = first.clamp(0, along.size - _PIXELS), (stop - own).clamp(1, _PIXELS)
            channels(writer, start, lambda point: _together(point, _PIXELS, own, count))

    work = _PIXELS * last.size * volume(total.bound)
    writer.in_tasks(grid[0] * grid[1], _GRAINS * writer.machine.grain // work, one_block)


def suits_sliding(kernel: Kernel) -> bool:
    """Whether each clamp moves one way with the pixel and the taps, so that two corners decide."""
    if kernel.inner or not has_overlapping_windows(kernel, _MOST_TAPS_ON_A_PROCESSOR):
        return False
    if most(kernel.axes[-2].size) <= _PIXELS:
        return False
    moving: tuple[Axis, ...] = kernel.axes[-2], *kernel.reductions[0].bound
    steps = [x.inner.stride(axis) for x in edges_of(kernel, moving[1:]) for axis in moving]
    return all(step is not None and least(step) >= 0 for step in steps)


def _together(start: Point, pixels: int, first_stored: Index, stored: Index | int) -> None:
    """Reduces the windows of `pixels` pixels from `start`, and stores some of their results."""
    writer, width = start.writer, start.lanes.width
    builder, (total,), along = writer.builder, writer.kernel.reductions, writer.kernel.axes[-2]
    first = start.positions[along]
    neutral, _ = writer.reducer(total)
    # A large window's weights do not fit in a processor's registers, so its rows are a loop.
    is_large = writer.machine.is_simd and volume(total.bound) > SMALL_WINDOW
    rolled, unrolled = total.bound[: -1 * is_large], total.bound[-1 * is_large :]

    def one_row(row: Index, sums: list[Value]) -> list[Value]:
        points = (
            start.moved({along: first + at, **positions_of(rolled, row)}) for at in range(pixels)
        )
        return [
            builder.splat(point.over_window(total, unrolled, so_far), width)
            for point, so_far in zip(points, sums, strict=True)
        ]

    finished = builder.scratch(neutral.dtype, pixels * width)
    results = builder.fold(volume(rolled), [builder.splat(neutral, width)] * pixels, one_row)
    for at, result in enumerate(results):
        builder.store(finished, ZERO + at * width, result)

    def finish(at: Index) -> None:
        point = start.moved({along: first_stored + at})
        point.provide(total, builder.load(finished, (first_stored + at - first) * width, width))
        point.store_results()

    builder.loop(stored, finish)
