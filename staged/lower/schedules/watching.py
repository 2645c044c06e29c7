"""The range guard's instructions: for most vectors, one comparison and a branch not taken.

A row's peak is raised only until it reaches the normal range, whichever kernel, task or tile
computes that part of it. What overflows goes to one more slot, after those of the rows.
"""

from __future__ import annotations

import functools
from collections import defaultdict

import numpy as np

from staged.ir.dtypes import INT32
from staged.ir.index import ZERO, Index
from staged.lower.builder import Builder, Lanes
from staged.lower.loops import Atomic, Memory
from staged.lower.values import Value, larger
from staged.ops.guard import Range


def _bits(number: float) -> int:
    """A float32's bits. Magnitudes compare as their bits do, and bits are never flushed to 0."""
    return int(np.float32(number).view(INT32))


def check_range(
    builder: Builder, lanes: Lanes, x: Value, peaks: Memory, row: Index, limits: Range
) -> None:
    """Records in `peaks` what the guard must know of `x`, whose lanes belong to `row`."""

    def raise_to(place: Index, peak: Value) -> None:
        with builder.when(peak > 0):
            builder.atomic(Atomic.MAX, peaks, place, peak)

    size = x.bitcast(INT32) & 0x7FFFFFFF
    bar = size.like(_bits(limits.high) - 1)
    if limits.low:
        peak = builder.read(peaks, row, lanes)
        bar = (peak < _bits(limits.low)).select(peak, bar)
    size = lanes.where_active(size, 0) if size.lanes > 1 else size
    with builder.when(builder.any(size > bar)):
        overflows = (size >= _bits(limits.high)) & (size < _bits(np.inf))
        with builder.when(builder.any(overflows)):
            largest = builder.across_lanes(overflows.select(size, 0), larger)
            raise_to(ZERO + peaks.size - 1, largest)
        if not limits.low:
            return
        normal = size.like(_bits(limits.low))
        if lanes.axis not in row.axes:
            is_normal = builder.any(size >= normal)
            with builder.when(is_normal):  # No peak is ever higher, so a plain store is right.
                builder.atomic(Atomic.STORE, peaks, row, normal)
            with builder.when(~is_normal):
                raise_to(row, builder.across_lanes(size, larger))
            return
        size = (size < normal).select(size, normal)
        by_row: dict[Index, list[Value]] = defaultdict(list)
        for lane in lanes.numbers:
            by_row[lanes.pick(row, lane)].append(size.lane(lane))
        for index, sizes in by_row.items():
            raise_to(index, functools.reduce(larger, sizes))
