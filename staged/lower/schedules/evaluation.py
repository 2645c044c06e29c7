"""Turns a kernel's expressions into instructions, at a point that a schedule picks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from staged.ir import scalar
from staged.ir.dtypes import BOOL, FLOAT32, INT32, UINT32, DType
from staged.ir.index import ZERO, Axis, Clamp, Index, volume
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div, indicator, least, maximum, minimum, most, varies
from staged.lower.builder import SCALAR, Builder, Lanes
from staged.lower.kernel import Kernel, positions_of
from staged.lower.loops import Memory, Opcode, register_dtype
from staged.lower.numerics import formats, operations
from staged.lower.numerics.codes import Rounding
from staged.lower.numerics.formats import HalfSupport
from staged.lower.schedules.watching import check_range
from staged.lower.values import Value, VectorFloats, larger, smaller
from staged.ops.guard import range_of

_INDEPENDENT_SUMS = 4  # Enough to hide the latency of an addition.
_SCALAR_SUMS = 16  # As many as the narrowest vectors give, so that a long sum rounds no worse.
_LIGHT_BODY = 8
SMALL_WINDOW = 9
_FEW_LANES = 4  # So few do not repay a second loop, of unknown length, for what they leave over.


@dataclass(frozen=True)
class Machine:
    """What the shared schedules need to know about a target."""

    lanes: int
    index_dtype: DType
    half: HalfSupport
    #: About how many elements one task should handle.
    grain: int
    #: True on a CPU, where vectors of any width and shuffles are cheap.
    is_simd: bool
    #: How many elements of a row a task may keep, to avoid computing them twice.
    row_cache: int
    #: If false, an axis whose length is no multiple of `lanes` is left scalar.
    is_ragged: bool = True
    #: Whether a load or a store can take a number of lanes that is known only at run time.
    masks: bool = False
    #: How many tasks keep it busy. 0 where idle ones cost next to nothing.
    enough_tasks: int = 0
    floats: VectorFloats = VectorFloats.EXACT
    #: Whether scalar arithmetic on subnormals is quick, and no mode can flush them to 0.
    keeps_subnormals: bool = False
    #: Whether a multiply-add is sure to be rounded only once.
    has_fma: bool = False

    def lanes_for(self, length: int) -> int:
        takes_tails = self.is_ragged and (
            self.masks or self.lanes > _FEW_LANES or not varies(length)
        )
        return self.lanes if most(length) > 1 and (takes_tails or not length % self.lanes) else 1

    def tail(self, count: int, width: int) -> tuple[int, Lanes]:
        """How many turns, with which lanes, cover `count` elements that do not fill a vector."""
        if varies(count) and not self.masks:
            return count, Lanes(width, 1)
        return indicator(count), Lanes(width, maximum(count, 1))


def memories(kernels: Sequence[Kernel], machine: Machine) -> list[Memory]:
    """The buffers that these kernels share."""
    written = {n for k in kernels for n in (*(store.buffer for store in k.stores), *k.watched)}
    return [
        Memory(f"b{at}", formats.memory_dtype(b.dtype, machine.half), b.size, at in written)
        for at, b in enumerate(kernels[0].buffers)
    ]


@dataclass(frozen=True)
class Writer:
    """What a schedule is given: the kernel, the machine, and the builder to write with."""

    kernel: Kernel
    machine: Machine
    builder: Builder
    buffers: list[Memory]

    def in_tasks(self, count: int, per_task: int, body: Callable[[Index], None]) -> None:
        """Runs `body` for each of `count` items, about `per_task` of them in each task."""
        per_task = maximum(per_task if self.builder.is_parallel else count, 1)
        tasks, per_task = ceil_div(count, per_task), maximum(minimum(per_task, count), 1)
        first = self.builder.tasks(tasks) * per_task
        self.builder.loop((count - first).clamp(1, per_task), lambda at: body(first + at))

    def at(self, positions: Mapping[Axis, Index], lanes: Lanes = SCALAR) -> Point:
        return Point(self, positions, lanes, {})

    def integer(self, size: int, dtype: DType) -> Value:
        """A size as a value of this dtype, which holds it."""
        builder = self.builder
        if not varies(size):
            return builder.constant(size, dtype)
        return formats.converted(
            builder.value_of(size), builder.index_dtype, dtype, HalfSupport.NONE
        )

    def last_position(self, axis: Axis, like: Value) -> Value:
        """The last position along an axis that is not empty, or the most that `like` holds."""
        return self.integer(minimum(axis.size - 1, int(np.iinfo(like.dtype).max)), like.dtype)

    def reducer(self, reduction: Expr) -> tuple[Value, Callable[[Value, Value], Value]]:
        """A reduction's neutral value, and the function that combines two values."""
        name, dtype = reduction.detail, reduction.dtype
        neutral = self.builder.constant(scalar.identity(name, dtype), register_dtype(dtype))
        if (name, reduction.args[0].op, dtype) == ("max", "abs", FLOAT32):
            # Magnitudes are in the order of their bits, with NaN last.
            return neutral, lambda a, b: larger(a.bitcast(INT32), b.bitcast(INT32)).bitcast(dtype)
        return neutral, lambda a, b: operations.apply(name, (a, b), dtype, self.machine.half)

    def sweep(
        self, total: int, start: Index, span: int, width: int, body: Callable[[Index, Lanes], None]
    ) -> None:
        """Covers the elements from `start`, for `span` but not past `total`, a vector at a time.

        `start` is a multiple of `width`, and so is `span` unless it reaches `total`. `body` gets
        the position of each lane.
        """
        whole, left_over = divmod(total, width)
        full = Lanes(width, width)
        trips = (whole - start // width).clamp(
            0 if left_over or varies(total) else 1, ceil_div(span, width)
        )
        self.builder.loop(trips, lambda at: body(start + at * width + full.axis.index, full))
        if left_over:
            turns, tail = self.machine.tail(left_over, width)
            with self.builder.when(self.builder.within(whole * width - start, span)):
                self.builder.loop(
                    turns, lambda at: body(tail.axis.index + whole * width + at, tail)
                )


def _is_short(index: Index) -> bool:
    """Whether it fits an int32 with room to spare, also in the lanes that are idle."""
    return max(most(index.high), -least(index.low)) < 2**30


Schedule: TypeAlias = Callable[[Writer], None]
#: Supplies an expression's value at a point, in place of computing it.
Provider: TypeAlias = Callable[["Point"], Value]


@dataclass
class Point:
    """A position for each of a kernel's axes, at which its expressions can be evaluated.

    Where a position involves the lanes' axis, what depends on it is a vector.
    """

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
        kernel, builder = self.writer.kernel, self.writer.builder
        for reduction in kernel.reductions:  # Computed first, so that none nests in another.
            if reduction not in self.provided:
                self.provide(reduction, self.value(reduction))
        for store in kernel.stores:
            memory, half = self.writer.buffers[store.buffer], self.writer.machine.half
            value = formats.encoded(self.value(store.value), store.value.dtype, memory.dtype, half)
            builder.write(memory, store.index.substitute(self.positions), self.lanes, value)

    def _varies(self, expr: Expr) -> bool:
        lane = self.lanes.axis
        return any(lane in self.positions.get(axis, ZERO).axes for axis in expr.free_axes)

    def _is_contiguous(self, expr: Expr) -> bool:
        """Whether `expr` is short, and nothing in it has to be done lane by lane."""
        parts = scalar.walk([expr])
        strides = {
            e.index.substitute(self.positions).stride(self.lanes.axis) for e in parts if e.index
        }
        is_short = len(parts) <= 3 * _LIGHT_BODY
        return is_short and strides <= {0, 1} and not any(e.bound for e in parts)

    def value(self, expr: Expr) -> Value:
        if expr not in self._values:
            provider = self.provided.get(expr)
            self._values[expr] = self._compute(expr) if provider is None else provider(self)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Value:
        builder, half, lanes = self.writer.builder, self.writer.machine.half, self.lanes
        if expr.op == "constant":
            return builder.constant(expr.value, register_dtype(expr.dtype))
        if expr.op == "reduce":
            return self._reduce(expr)
        if expr.op == "band":
            return self.value(expr.args[0])
        if expr.op == "lookup":
            return self._lookup(expr)
        if expr.index is not None:
            index = expr.index.substitute(self.positions)
            if expr.op == "load":
                loaded = self._read(self.writer.buffers[expr.detail], index)
                return formats.decoded(loaded, expr.dtype, half)
            if expr.op == "watch":
                x, limits = self.value(expr.args[0]), range_of(expr.args[1].dtype)
                check_range(builder, lanes, x, self.writer.buffers[expr.detail], index, limits)
                return x
            if expr.op == "within":
                return self._within(index, expr.detail)
            return self._position(index, expr.dtype)
        if rounding := Rounding.of(expr, self.writer.machine.has_fma):
            return rounding.code(self.value)
        args = list(map(self.value, expr.args))
        if expr.op == "bitcast":
            return args[0].bitcast(expr.dtype)
        if expr.op == "convert":
            return formats.converted(args[0], expr.args[0].dtype, expr.dtype, half)
        return operations.apply(expr.op, args, expr.dtype, half)

    def _read(self, memory: Memory, index: Index) -> Value:
        """Elements in reverse order, or every other one, are whole loads and a shuffle."""
        builder, lanes, width = self.writer.builder, self.lanes, self.lanes.width
        stride = index.stride(lanes.axis)
        if not (self.writer.machine.is_simd and lanes.active == width and stride in (-1, 2)):
            return builder.read(memory, index, lanes)
        first = lanes.pick(index, 0)
        starts = [first + 1 - width] if stride < 0 else [first, first + width - 1]
        order = (
            range(width)[::-1] if stride < 0 else (2 * n + (2 * n >= width) for n in range(width))
        )
        loaded = [builder.load(memory, start, width) for start in starts]
        return builder.emit(Opcode.SHUFFLE, loaded[0].dtype, width, *loaded, detail=tuple(order))

    def _within(self, index: Index, size: int) -> Value:
        """One comparison of vectors where those are cheap, and otherwise one for each lane."""
        writer, lanes = self.writer, self.lanes
        is_open = not (index.is_inside(size) or index.is_outside(size))
        is_short = _is_short(index) and most(size) < 2**31
        if writer.machine.is_simd and is_open and is_short and index.stride(lanes.axis):
            limit = writer.integer(maximum(size, 0), INT32).bitcast(UINT32)
            return self._position(index, INT32).bitcast(UINT32) < limit
        return writer.builder.lane_by_lane(index, lanes, lambda i: writer.builder.within(i, size))

    def _position(self, index: Index, dtype: DType) -> Value:
        builder, lanes = self.writer.builder, self.lanes
        clamps = [(x, n) for x, n in index.terms if isinstance(x, Clamp) and lanes.axis in x.axes]
        if clamps and self.writer.machine.is_simd and _is_short(clamps[0][0].inner):
            (clamp, factor), integer = (
                clamps[0],
                functools.partial(self.writer.integer, dtype=dtype),
            )
            held = larger(self._position(clamp.inner, dtype), integer(clamp.low))
            rest = self._position(index - Index(clamps[:1]), dtype)
            return smaller(held, integer(clamp.high)) * integer(factor) + rest
        if not (stride := index.stride(lanes.axis)):
            return builder.lane_by_lane(index, lanes, lambda i: builder.value_of(i).convert(dtype))
        steps = [self.writer.integer(lane * stride, dtype) for lane in lanes.numbers]
        first = builder.value_of(lanes.pick(index, 0)).convert(dtype)
        return first + builder.vector(steps, lanes.width)

    def _lookup(self, expr: Expr) -> Value:
        (wanted, body), (axis,), builder = expr.args, expr.bound, self.writer.builder
        position = self.value(wanted)
        last = self.writer.last_position(axis, position)
        position = (position > last).select(last, (position < 0).select(0, position))
        if position.lanes == 1:
            return self.moved({axis: self._as_position(position, axis.size)}).value(body)
        if not self._may_be_a_run(expr):
            return self._gathered(expr, position)
        # Positions that follow from a range mostly count up, as those of a frame or of padding do.
        width, first = self.lanes.width, position.lane(0)
        steps = builder.vector([position.like(lane) for lane in range(width)], width)
        is_scattered = builder.any((position - steps).ne(first))
        held = builder.scratch(register_dtype(expr.dtype), width)
        with builder.when(is_scattered):
            builder.store(held, ZERO, self._gathered(expr, position))
        with builder.when(~is_scattered):
            run = self._as_position(first, axis.size - width + 1) + self.lanes.axis.index
            builder.store(held, ZERO, builder.splat(self.moved({axis: run}).value(body), width))
        return builder.load(held, ZERO, width)

    def _as_position(self, value: Value, size: int) -> Index:
        builder = self.writer.builder
        return builder.as_index(
            formats.converted(value, value.dtype, builder.index_dtype, HalfSupport.NONE), size
        )

    def _may_be_a_run(self, lookup: Expr) -> bool:
        (wanted, body), (axis,), lanes = lookup.args, lookup.bound, self.lanes
        is_whole = self.writer.machine.is_simd and lanes.active == lanes.width <= most(axis.size)
        loads = [x.index for x in scalar.walk([body]) if x.op == "load" and x.index]
        is_contiguous = any(x.stride(axis) == 1 for x in loads) and body.dtype != BOOL
        sources = {x.op for x in scalar.walk([wanted])}
        return is_whole and is_contiguous and "position" in sources and "lookup" not in sources

    def _gathered(self, lookup: Expr, position: Value) -> Value:
        (_, body), (axis,), values = lookup.args, lookup.bound, []
        for lane in self.lanes.numbers:
            positions = {its: self.lanes.pick(at, lane) for its, at in self.positions.items()}
            positions[axis] = self._as_position(position.lane(lane), axis.size)
            values.append(Point(self.writer, positions, SCALAR, self.provided, lane).value(body))
        return self.writer.builder.vector(values, self.lanes.width)

    def over_window(self, reduction: Expr, axes: Sequence[Axis], total: Value) -> Value:
        """`total` with the terms along these of a reduction's axes, which are written out."""
        (body,), (_, combine) = reduction.args, self.writer.reducer(reduction)
        fuses = (reduction.detail, body.op, body.dtype) == ("add", "mul", FLOAT32)
        for at in range(volume(axes)):
            tap = self.moved(positions_of(axes, ZERO + at))
            if fuses and self.writer.machine.has_fma:
                total = tap.value(body.args[0]).mul_add(tap.value(body.args[1]), total)
            else:
                total = combine(total, tap.value(body))
        return total

    def _reduce(self, expr: Expr) -> Value:
        """Reduces with lanes along the reduction, unless they stand for different results."""
        builder, (body,), (*outer, last) = self.writer.builder, expr.args, expr.bound
        across = self._varies(expr)
        width = 1 if across else self.writer.machine.lanes_for(last.size)
        whole, left_over = divmod(last.size, width)
        light = len(scalar.walk([body])) <= _LIGHT_BODY * len(self.provided) + _LIGHT_BODY
        is_wide = across and self.lanes.width > self.writer.machine.lanes
        count = (
            _INDEPENDENT_SUMS
            if light and most(whole) >= 4 * _INDEPENDENT_SUMS and not is_wide
            else 1
        )
        if self.writer.machine.lanes == 1 and count > 1 and most(whole) >= 4 * _SCALAR_SUMS:
            count = _SCALAR_SUMS
        neutral, combine = self.writer.reducer(expr)
        is_small = not varies(volume(expr.bound)) and volume(expr.bound) <= SMALL_WINDOW
        is_window = across and is_small and self._is_contiguous(body)
        if is_window and self.writer.machine.is_simd:
            # A small window is unrolled, so that each tap's address leaves the innermost loop.
            return self.over_window(expr, expr.bound, neutral)

        full = Lanes(width, width)

        def term(point: Point, start: Index, lanes: Lanes = full) -> Value:
            if across:
                return point.moved({last: start}).value(body)
            point = point.moved({last: start + lanes.axis.index}, lanes)
            return lanes.where_active(point.value(body), neutral)

        def nest(point: Point, axes: Sequence[Axis], sums: list[Value]) -> list[Value]:
            if axes:
                return builder.fold(
                    axes[0].size, sums, lambda at, s: nest(point.moved({axes[0]: at}), axes[1:], s)
                )
            sums = builder.fold(
                whole // count,
                sums,
                lambda at, s: [
                    combine(s[k], term(point, (at * count + k) * width)) for k in range(count)
                ],
            )

            def add(k: int, turns: int, start: int, lanes: Lanes) -> None:
                (sums[k],) = builder.fold(
                    turns,
                    [sums[k]],
                    lambda at, s: [
                        combine(s[0], term(point, at * most(lanes.active) + start, lanes))
                    ],
                )

            done, odd = whole // count * count, whole % count
            for k, turns in [(0, odd)] if varies(odd) else enumerate([1] * odd):
                add(k, turns, (done + k) * width, full)
            turns, tail = self.writer.machine.tail(left_over, width)
            add(-1, turns, whole * width, tail)
            return sums

        start = builder.splat(neutral, self.lanes.width if across else width)
        total, *others = nest(self, outer, [start] * count)
        for other in others:
            total = combine(total, other)
        return total if across else builder.across_lanes(total, combine)
