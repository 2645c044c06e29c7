"""The range guard's instructions: a comparison for each vector, and a rare atomic maximum.

A row's peak is raised only until it reaches the normal range, and by what overflows. So after a
row's first vector the branch is not taken, whichever kernel, task or tile computes the rest.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from staged.ir.dtypes import BOOL, INT32
from staged.ir.index import Index
from staged.lower.loops import Memory, Value
from staged.ops.guard import Range

if TYPE_CHECKING:
    from staged.lower.schedules.evaluation import Point


def _bits(number: float) -> int:
    """Magnitudes are ordered as their bits are, and integers are never flushed to zero."""
    return int(np.float32(number).view(INT32))


def _larger(a: Value, b: Value) -> Value:
    return (a < b).select(b, a)


def check_range(point: Point, x: Value, peaks: Memory, row: Index, limits: Range) -> None:
    builder, lanes = point.writer.builder, point.lanes
    size = x.bitcast(INT32) & 0x7FFFFFFF
    bar = size.like(_bits(limits.high) - 1)
    if limits.low:
        peak = point.read(peaks, row)
        bar = (peak < _bits(limits.low)).select(peak, bar)
    above = size > bar
    if above.lanes > lanes.active:
        above &= builder.vector(
            [builder.constant(lane < lanes.active, BOOL) for lane in range(above.lanes)],
            above.lanes,
        )
    with builder.when(builder.any(above)):
        size = (above & (size < _bits(np.inf))).select(size, 0)
        if lanes.axis not in row.axes:
            builder.raise_to(peaks, row, builder.across_lanes(size, _larger))
            return
        by_row: dict[Index, list[Value]] = defaultdict(list)
        for lane in range(lanes.active):
            by_row[point.in_lane(row, lane)].append(size.lane(lane))
        for index, sizes in by_row.items():
            builder.raise_to(peaks, index, functools.reduce(_larger, sizes))
