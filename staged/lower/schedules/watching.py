"""The range guard's instructions: for most vectors, one comparison and a branch not taken.

A row's peak is raised only until it reaches the normal range, whichever kernel, task or tile
computes that part of it. What overflows goes to one more slot, after those of the rows.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from staged.ir.dtypes import INT32
from staged.ir.index import ZERO, Index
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
    builder = point.writer.builder
    size = x.bitcast(INT32) & 0x7FFFFFFF
    bar = size.like(_bits(limits.high) - 1)
    if limits.low:
        peak = point.read(peaks, row)
        bar = (peak < _bits(limits.low)).select(peak, bar)
    size = point.where_active(size, 0) if size.lanes > 1 else size
    with builder.when(builder.any(size > bar)):
        overflows = (size >= _bits(limits.high)) & (size < _bits(np.inf))
        with builder.when(builder.any(overflows)):
            largest = builder.across_lanes(overflows.select(size, 0), _larger)
            builder.raise_to(peaks, ZERO + peaks.size - 1, largest)
        if limits.low:
            _raise_peaks(point, size, peaks, row, size.like(_bits(limits.low)))


def _raise_peaks(point: Point, size: Value, peaks: Memory, row: Index, normal: Value) -> None:
    builder, lanes = point.writer.builder, point.lanes
    if lanes.axis not in row.axes:
        is_normal = builder.any(size >= normal)
        with builder.when(is_normal):  # No peak is higher, so this needs no lock.
            builder.atomic("store", peaks, row, normal)
        with builder.when(~is_normal):
            builder.raise_to(peaks, row, builder.across_lanes(size, _larger))
        return
    size = (size < normal).select(size, normal)
    by_row: dict[Index, list[Value]] = defaultdict(list)
    for lane in range(lanes.active):
        by_row[point.in_lane(row, lane)].append(size.lane(lane))
    for index, sizes in by_row.items():
        builder.raise_to(peaks, index, functools.reduce(_larger, sizes))
