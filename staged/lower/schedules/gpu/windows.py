"""Depthwise convolution and pooling: an invocation takes a few pixels, whose windows overlap.

The windows are written out, and the builder then makes one load of those that are equal.
"""

from __future__ import annotations

import functools

from staged.ir import scalar
from staged.ir.index import ZERO, Index, ceil_div, unravel, volume
from staged.lower.kernel import Kernel
from staged.lower.schedules.evaluation import Lanes, Writer, positions_of

_PIXELS = 4
_MOST_TAPS = 25
_LONGEST_BODY = 24


def has_overlapping_windows(kernel: Kernel) -> bool:
    if len(kernel.reductions) != 1 or len(kernel.axes) < 2:
        return False
    (total,), (along, last) = kernel.reductions, kernel.axes[-2:]
    body = scalar.walk(total.args)
    if volume(total.bound) > _MOST_TAPS or len(body) > _LONGEST_BODY:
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


def windows(writer: Writer) -> None:
    kernel, builder = writer.kernel, writer.builder
    (*outer, along, last), (total,) = kernel.axes, kernel.reductions
    pixels, width = min(_PIXELS, along.size), writer.machine.lanes_for(last.size)
    grid = volume(outer), ceil_div(along.size, pixels), ceil_div(last.size, width)
    line, block, vector = unravel(builder.tasks(grid[0] * grid[1] * grid[2]), grid)
    first = (block * pixels).clamp(0, along.size - pixels)
    taps = [positions_of(total.bound, ZERO + at) for at in range(volume(total.bound))]
    neutral, combine = writer.reducer(total)
    finished = builder.scratch(neutral.dtype, pixels * width)

    def compute(channel: Index, lanes: Lanes) -> None:
        start = writer.at({**positions_of(outer, line), last: channel}, lanes)
        for at in range(pixels):
            terms = (start.moved({along: first + at, **tap}).value(total.args[0]) for tap in taps)
            result = functools.reduce(combine, terms, neutral)
            builder.store(finished, ZERO + at * width, builder.splat(result, width))

        def finish(at: Index) -> None:
            pixel = block * pixels + at
            point = start.moved({along: pixel})
            point.provide(total, builder.load(finished, (pixel - first) * width, width))
            point.store_results()

        builder.loop((along.size - block * pixels).clamp(1, pixels), finish)

    writer.sweep(last.size, vector * width, width, width, compute)
