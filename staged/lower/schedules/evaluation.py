"""Turns a kernel's expressions into instructions, at a point that a schedule picks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from staged.ir import dtypes, scalar
from staged.ir.dtypes import DType
from staged.ir.index import ZERO, Axis, Index, ceil_div, unravel, volume
from staged.ir.scalar import Expr
from staged.lower.builder import Builder, VectorFloats
from staged.lower.kernel import Kernel
from staged.lower.loops import Memory, Operand, Value, register_dtype
from staged.lower.numerics import formats, operations
from staged.lower.numerics.formats import HalfSupport
from staged.lower.schedules.watching import check_range
from staged.ops.guard import range_of

_INDEPENDENT_SUMS = 4  # Enough to hide the latency of an addition.
_SCALAR_SUMS = 16  # As many as the narrowest vectors give, so that a long sum rounds no worse.
_LIGHT_BODY = 8
_SMALL_WINDOW = 9


@dataclass(frozen=True)
class Machine:
    """What the shared schedules need to know about a target."""

    lanes: int
    index_dtype: DType
    half: HalfSupport
    #: About how many elements one task should handle.
    grain: int
    #: Whether vectors are the processor's own: any width, or a shuffle, is cheap.
    is_simd: bool
    #: How many elements of a row a task may keep, to avoid computing them twice.
    row_cache: int
    #: Whether a length that is no multiple of `lanes` is worth vectors even so.
    is_ragged: bool = True
    floats: VectorFloats = VectorFloats.EXACT
    #: Whether scalar arithmetic on them is quick, and no mode can flush them.
    keeps_subnormals: bool = False

    def lanes_for(self, length: int) -> int:
        return self.lanes if length > 1 and (self.is_ragged or not length % self.lanes) else 1


@dataclass(frozen=True)
class Lanes:
    """A vector of `width` lanes, of which the first `active` hold elements."""

    width: int = 1
    active: int = 1

    @property
    def axis(self) -> Axis:
        return Axis("lane", self.active)


SCALAR = Lanes()


def memories(kernels: Sequence[Kernel], machine: Machine) -> list[Memory]:
    """The buffers that these kernels share."""
    written = {n for k in kernels for n in (*(store.buffer for store in k.stores), *k.watched)}
    return [
        Memory(f"b{at}", formats.memory_dtype(b.dtype, machine.half), b.size, at in written)
        for at, b in enumerate(kernels[0].buffers)
    ]


def positions_of(axes: Sequence[Axis], flat: Index) -> dict[Axis, Index]:
    return dict(zip(axes, unravel(flat, [axis.size for axis in axes]), strict=True))


@dataclass(frozen=True)
class Writer:
    """One kernel's loops, while a schedule writes them."""

    kernel: Kernel
    machine: Machine
    builder: Builder
    buffers: list[Memory]

    def in_tasks(self, count: int, per_task: int, body: Callable[[Index], None]) -> None:
        per_task = min(max(per_task, 1), count) if self.builder.is_parallel else count
        first = self.builder.tasks(ceil_div(count, per_task)) * per_task
        self.builder.loop((count - first).clamp(1, per_task), lambda at: body(first + at))

    def at(self, positions: Mapping[Axis, Index], lanes: Lanes = SCALAR) -> Point:
        return Point(self, positions, lanes, {})

    def reducer(self, reduction: Expr) -> tuple[Value, Callable[[Value, Value], Value]]:
        """What it starts from, and how it combines two values."""
        name, dtype = reduction.detail, reduction.dtype
        neutral = self.builder.constant(scalar.identity(name, dtype), register_dtype(dtype))
        return neutral, lambda a, b: operations.apply(name, (a, b), dtype, self.machine.half)

    def sweep(
        self, total: int, start: Index, span: int, width: int, body: Callable[[Index, Lanes], None]
    ) -> None:
        """Covers the elements from `start`, for `span` but not past `total`, a vector at a time.

        `start` and `span` are multiples of `width`. `body` gets the position of each lane.
        """
        whole, left_over = divmod(total, width)
        full = Lanes(width, width)
        trips = (whole - start // width).clamp(0 if left_over else 1, span // width)
        self.builder.loop(trips, lambda at: body(start + at * width + full.axis.index, full))
        if left_over:
            tail = Lanes(width, left_over)
            with self.builder.when(self.builder.within(whole * width - start, span)):
                body(tail.axis.index + whole * width, tail)


Schedule: TypeAlias = Callable[[Writer], None]
#: Supplies an expression's value at a point, in place of computing it.
Provider: TypeAlias = Callable[["Point"], Value]


@dataclass
class Point:
    """A position for each axis. Those that involve the lane axis make values vectors."""

    writer: Writer
    positions: Mapping[Axis, Index]
    lanes: Lanes
    provided: dict[Expr, Provider]
    #: Set when this point stands for one lane of a vector.
    only_lane: int | None = None
    _values: dict[Expr, Value] = field(default_factory=dict)

    def moved(self, positions: Mapping[Axis, Index], lanes: Lanes | None = None) -> Point:
        merged = {**self.positions, **positions}
        return Point(self.writer, merged, lanes or self.lanes, dict(self.provided), self.only_lane)

    def provide(self, expr: Expr, value: Value) -> None:
        def provider(point: Point) -> Value:
            return value if point.only_lane is None else value.lane(point.only_lane)

        self.provided[expr] = provider

    def store_results(self) -> None:
        kernel = self.writer.kernel
        for reduction in kernel.reductions:  # First, so that none runs within another's loop.
            if reduction not in self.provided:
                self.provide(reduction, self.value(reduction))
        for store in kernel.stores:
            memory = self.writer.buffers[store.buffer]
            value = formats.encoded(self.value(store.value), store.value.dtype, memory.dtype)
            self.write(memory, store.index.substitute(self.positions), value)

    def write(self, memory: Memory, index: Index, value: Value) -> None:
        builder, (width, active) = self.writer.builder, (self.lanes.width, self.lanes.active)
        if index.stride(self.lanes.axis) == 1:
            builder.store(memory, self.in_lane(index, 0), builder.splat(value, width), active)
            return
        for lane in range(active):
            builder.store(memory, self.in_lane(index, lane), value.lane(lane))

    def read(self, memory: Memory, index: Index) -> Value:
        builder = self.writer.builder
        if index.stride(self.lanes.axis) == 1:
            return builder.load(memory, self.in_lane(index, 0), self.lanes.width, self.lanes.active)
        return self._lane_by_lane(index, lambda at: builder.load(memory, at))

    def where_active(self, value: Value, otherwise: Operand) -> Value:
        builder, (width, active) = self.writer.builder, (self.lanes.width, self.lanes.active)
        if active == width:
            return value
        mask = [builder.constant(lane < active, dtypes.BOOL) for lane in range(width)]
        return builder.vector(mask, width).select(value, otherwise)

    def in_lane(self, index: Index, lane: int) -> Index:
        return index.substitute({self.lanes.axis: ZERO + lane})

    def _lane_by_lane(self, index: Index, compute: Callable[[Index], Value]) -> Value:
        if self.lanes.axis not in index.axes:
            return compute(index)
        values = [compute(self.in_lane(index, lane)) for lane in range(self.lanes.active)]
        return self.writer.builder.vector(values, self.lanes.width)

    def _varies(self, expr: Expr) -> bool:
        return any(
            self.lanes.axis in self.positions.get(axis, ZERO).axes for axis in expr.free_axes
        )

    def _is_contiguous(self, expr: Expr) -> bool:
        """Whether it is short, and nothing in it has to be done lane by lane."""
        parts = scalar.walk([expr])
        strides = {
            e.index.substitute(self.positions).stride(self.lanes.axis) for e in parts if e.index
        }
        return (
            len(parts) <= 3 * _LIGHT_BODY and strides <= {0, 1} and not any(e.bound for e in parts)
        )

    def value(self, expr: Expr) -> Value:
        if expr not in self._values:
            provider = self.provided.get(expr)
            self._values[expr] = self._compute(expr) if provider is None else provider(self)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Value:
        builder, half = self.writer.builder, self.writer.machine.half
        if expr.op == "constant":
            return builder.constant(expr.value, register_dtype(expr.dtype))
        if expr.op == "reduce":
            return self._reduce(expr)
        if expr.op == "lookup":
            return self._lookup(expr)
        if expr.index is not None:
            index = expr.index.substitute(self.positions)
            if expr.op == "load":
                return formats.decoded(
                    self.read(self.writer.buffers[expr.detail], index), expr.dtype
                )
            if expr.op == "watch":
                x, limits = self.value(expr.args[0]), range_of(expr.args[1].dtype)
                check_range(self, x, self.writer.buffers[expr.detail], index, limits)
                return x
            if expr.op == "within":
                return self._lane_by_lane(index, lambda at: builder.within(at, expr.detail))
            return self._position(index, expr.dtype)
        args = list(map(self.value, expr.args))
        if expr.op == "convert":
            return formats.converted(args[0], expr.args[0].dtype, expr.dtype, half)
        return operations.apply(expr.op, args, expr.dtype, half)

    def _position(self, index: Index, dtype: DType) -> Value:
        builder, stride = self.writer.builder, index.stride(self.lanes.axis)
        if not stride:
            return self._lane_by_lane(index, lambda at: builder.value_of(at).convert(dtype))
        steps = [builder.constant(lane * stride, dtype) for lane in range(self.lanes.active)]
        first = builder.value_of(self.in_lane(index, 0)).convert(dtype)
        return first + builder.vector(steps, self.lanes.width)

    def _lookup(self, expr: Expr) -> Value:
        (wanted, body), (axis,), builder = expr.args, expr.bound, self.writer.builder
        position = self.value(wanted)
        last = min(axis.size - 1, int(np.iinfo(position.dtype).max))
        position = (position > last).select(last, (position < 0).select(0, position))
        position = formats.converted(position, wanted.dtype, builder.index_dtype, HalfSupport.NONE)
        if position.lanes == 1:
            return self.moved({axis: builder.as_index(position, axis.size)}).value(body)
        values = []
        for lane in range(self.lanes.active):
            positions = {its: self.in_lane(index, lane) for its, index in self.positions.items()}
            positions[axis] = builder.as_index(position.lane(lane), axis.size)
            values.append(Point(self.writer, positions, SCALAR, self.provided, lane).value(body))
        return builder.vector(values, self.lanes.width)

    def _reduce(self, expr: Expr) -> Value:
        """Lanes go along the reduction, unless they already stand for different results."""
        builder, (body,), (*outer, last) = self.writer.builder, expr.args, expr.bound
        across = self._varies(expr)
        width = 1 if across else self.writer.machine.lanes_for(last.size)
        whole, left_over = divmod(last.size, width)
        light = len(scalar.walk([body])) <= _LIGHT_BODY * len(self.provided) + _LIGHT_BODY
        is_wide = across and self.lanes.width > self.writer.machine.lanes
        count = _INDEPENDENT_SUMS if light and whole >= 4 * _INDEPENDENT_SUMS and not is_wide else 1
        if self.writer.machine.lanes == 1 and count > 1 and whole >= 4 * _SCALAR_SUMS:
            count = _SCALAR_SUMS
        neutral, combine = self.writer.reducer(expr)
        is_window = across and volume(expr.bound) <= _SMALL_WINDOW and self._is_contiguous(body)
        if is_window and self.writer.machine.is_simd:
            # Written out, so that each tap's address leaves the loop over the lanes.
            taps = (positions_of(expr.bound, ZERO + at) for at in range(volume(expr.bound)))
            return functools.reduce(combine, (self.moved(tap).value(body) for tap in taps), neutral)

        def term(point: Point, vector: Index, active: int = width) -> Value:
            if across:
                return point.moved({last: vector}).value(body)
            lanes = Lanes(width, active)
            point = point.moved({last: vector * width + lanes.axis.index}, lanes)
            return point.where_active(point.value(body), neutral)

        def nest(point: Point, axes: Sequence[Axis], sums: list[Value]) -> list[Value]:
            if axes:
                return builder.fold(
                    axes[0].size, sums, lambda at, s: nest(point.moved({axes[0]: at}), axes[1:], s)
                )
            sums = builder.fold(
                whole // count,
                sums,
                lambda at, s: [combine(s[k], term(point, at * count + k)) for k in range(count)],
            )
            for k in range(whole % count):
                sums[k] = combine(sums[k], term(point, ZERO + whole // count * count + k))
            if left_over:
                sums[-1] = combine(sums[-1], term(point, ZERO + whole, left_over))
            return sums

        start = builder.splat(neutral, self.lanes.width if across else width)
        total, *others = nest(self, outer, [start] * count)
        for other in others:
            total = combine(total, other)
        return total if across else builder.across_lanes(total, combine)
