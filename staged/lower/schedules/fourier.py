"""The Fourier transform of each line in scratch, by Stockham's passes of butterflies.

A processor takes several lines at once, one in each lane, so that no butterfly needs a shuffle.
Where memory runs along the lines, square blocks are turned on the way in or out.
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from staged.ir import scalar
from staged.ir.index import ZERO, Axis, Index, unravel, volume
from staged.ir.sizes import ceil_div, maximum, minimum, most, round_up
from staged.lower.algorithms.lines import radices_of
from staged.lower.builder import Lanes
from staged.lower.kernel import Kernel, positions_of
from staged.lower.loops import Memory
from staged.lower.schedules.evaluation import Point, Writer
from staged.lower.schedules.lines import Crew
from staged.lower.schedules.transposing import turned
from staged.lower.values import Operand, Value

_STEPS_PER_ELEMENT = 4


class _Complex(NamedTuple):
    """A complex number in two registers."""

    real: Value
    imag: Value

    def plus(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def times(self, cosine: Operand, sine: Operand) -> _Complex:
        x, y = self
        return _Complex(x.mul_add(cosine, y * -sine), y.mul_add(cosine, x * sine))

    def with_turned(self, other: _Complex) -> tuple[_Complex, _Complex]:
        """Itself minus and plus i times `other`."""
        (x, y), (u, v) = self, other
        return _Complex(x + v, y - u), _Complex(x - v, y + u)


def _butterfly(xs: Sequence[_Complex]) -> list[_Complex]:
    """The transform of a few registers."""
    size, half = len(xs), len(xs) // 2
    if size % 2:
        return _odd_butterfly(xs)
    pairs = []
    for k, (even, odd) in enumerate(zip(_butterfly(xs[::2]), _butterfly(xs[1::2]), strict=True)):
        if 4 * k == size:
            pairs.append(even.with_turned(odd))
            continue
        root = cmath.rect(1, -2 * math.pi * k / size)
        odd = odd.times(root.real, root.imag) if k else odd
        pairs.append((even.plus(odd), even.minus(odd)))
    return [pairs[k % half][k // half] for k in range(size)]


def _odd_butterfly(xs: Sequence[_Complex]) -> list[_Complex]:
    """Frequencies k and -k share their cosines, and so do the inputs j and -j."""
    first, steps = xs[0], range(1, (len(xs) + 1) // 2)
    sums, gaps = [xs[j].plus(xs[-j]) for j in steps], [xs[j].minus(xs[-j]) for j in steps]

    def weighted(terms: list[_Complex], wave: Callable[[float], float], k: int) -> _Complex:
        weights = [wave(2 * math.pi * j * k / len(xs)) for j in steps]
        total = _Complex(*(part * weights[0] for part in terms[0]))
        for term, weight in zip(terms[1:], weights[1:], strict=True):
            total = _Complex(*map(Value.mul_add, term, [weight] * 2, total))
        return total

    pairs = [
        first.plus(weighted(sums, math.cos, k)).with_turned(weighted(gaps, math.sin, k))
        for k in steps
    ]
    total = functools.reduce(_Complex.plus, sums, first)
    return [total, *(pair[0] for pair in pairs), *(pair[1] for pair in reversed(pairs))]


def line_axes(kernel: Kernel) -> list[Axis]:
    """The axes that pick a line. The kernel's others are the part and the frequency."""
    frequency = next(expr.index for expr in kernel.exprs if expr.op == "fourier")
    assert frequency is not None
    return [axis for axis in kernel.axes[1:] if axis not in frequency.axes]


def length_of(kernel: Kernel) -> int:
    return next(expr.bound[1].size for expr in kernel.exprs if expr.op == "fourier")


def fourier(writer: Writer) -> None:
    *outer, across = line_axes(writer.kernel) or [Axis("_", 1)]
    machine, crew = writer.machine, Crew(writer.builder, writer.builder.loop)
    width = min(machine.lanes, 2 ** (most(across.size) - 1).bit_length()) if machine.is_simd else 1
    lanes = Lanes(width, maximum(minimum(width, across.size), 1))
    grid = volume(outer), ceil_div(across.size, width)

    def group(number: Index) -> None:
        others, at = unravel(number, grid)
        # The last group moves back and overlaps, which keeps it whole.
        first = (at * width).clamp(0, maximum(across.size - width, 0))
        positions = {**positions_of(outer, others), across: first + lanes.axis.index}
        _Lines(writer.at(positions, lanes), crew, across).transform()

    per_task = machine.grain // (_STEPS_PER_ELEMENT * width * length_of(writer.kernel))
    writer.in_tasks(grid[0] * grid[1], per_task, group)


def transform_line(writer: Writer, number: Index, crew: Crew) -> None:
    _Lines(writer.at(positions_of(line_axes(writer.kernel), number)), crew, None).transform()


class _Lines:
    """The lines in the lanes of `head`, which lie along `across`."""

    def __init__(self, head: Point, crew: Crew, across: Axis | None) -> None:
        self._head, self._crew, self._across, self._builder = head, crew, across, crew.builder
        kernel, self._width = head.writer.kernel, head.lanes.width
        found = (expr for expr in kernel.exprs if expr.op == "fourier")
        self._parts = sorted(found, key=operator.attrgetter("detail"))
        self._operands, self._roots = self._parts[0].args[:2], self._parts[0].args[2:]
        (self._along, self._turn), self._length = self._parts[0].bound, length_of(kernel)
        (self._frequency,) = set(kernel.axes[1:]).difference(line_axes(kernel))

    def transform(self) -> None:
        size, dtype = 2 * round_up(self._length, self._width) * self._width, self._parts[0].dtype
        source, spare = (self._crew.scratch(dtype, size) for _ in range(2))
        self._load(source, spare)
        done = 1
        for radix in radices_of(self._length) or ():
            self._crew.each(
                self._length // radix, functools.partial(self._step, source, spare, radix, done)
            )
            source, spare, done = spare, source, done * radix
        self._store(source, spare)

    def _place(self, at: Index, part: int) -> Index:
        return (at * 2 + part) * self._width

    def _read(self, memory: Memory, at: Index) -> _Complex:
        return _Complex(
            *(self._builder.load(memory, self._place(at, n), self._width) for n in (0, 1))
        )

    def _write(self, memory: Memory, at: Index, parts: Sequence[Value]) -> None:
        for part, x in enumerate(parts):
            self._builder.store(memory, self._place(at, part), self._builder.splat(x, self._width))

    def _step(self, source: Memory, result: Memory, radix: int, done: int, at: Index) -> None:
        """One butterfly, in the pass that follows those whose radices multiply to `done`."""
        xs = [self._read(source, at + leg * (self._length // radix)) for leg in range(radix)]
        start = at // done * done
        for leg, x in enumerate(_butterfly(xs)):
            if leg and start != ZERO:
                x = x.times(
                    *map(self._head.writer.at({self._turn: start * leg}).value, self._roots)
                )
            self._write(result, at % done + start * radix + leg * done, x)

    def _turn_block(self, source: Memory, start: Index, result: Memory, place: Index) -> None:
        builder, width = self._builder, self._width

        def one_part(part: Index) -> None:
            rows = [self._place(ZERO + row, 0) + part * width for row in range(width)]
            vectors = [builder.load(source, self._place(start, 0) + row, width) for row in rows]
            for row, x in zip(rows, turned(builder, vectors), strict=True):
                builder.store(result, self._place(place, 0) + row, x)

        builder.loop(2, one_part)

    def _in_line(self, lane: Index, axis: Axis, position: Index, lanes: Lanes) -> Point:
        """The point for one of the lines, with lanes along it."""
        assert self._across is not None
        own = self._head.lanes
        line = own.pick(self._head.positions[self._across], 0) + lane.clamp(0, own.active - 1)
        return self._head.moved({self._across: line, axis: position}, lanes)

    def _load(self, memory: Memory, block: Memory) -> None:
        builder, width, along, count = self._builder, self._width, self._along, self._along.size
        indices = [x.index for x in scalar.walk(self._operands) if x.op == "load" and x.index]
        runs_across = self._across and any(
            x.stride(self._across) == 1 and x.stride(along) != 1 and along in x.axes
            for x in indices
        )

        def load_block(position: Index, lanes: Lanes) -> None:
            def one_line(lane: Index) -> None:
                values = map(self._in_line(lane, along, position, lanes).value, self._operands)
                self._write(block, lane, [lanes.where_active(x, 0) for x in values])

            builder.loop(width, one_line)
            self._turn_block(block, ZERO, memory, lanes.pick(position, 0))

        def load(at: Index) -> None:
            self._write(memory, at, list(map(self._head.moved({along: at}).value, self._operands)))

        zeros = [builder.constant(0, memory.dtype)] * 2
        self._crew.deal(self._length - count, lambda at: self._write(memory, at + count, zeros))
        if width == 1 or runs_across:
            self._crew.each(count, load)
        else:
            self._head.writer.sweep(count, ZERO, count, width, load_block)

    def _store(self, memory: Memory, block: Memory) -> None:
        writer, frequency = self._head.writer, self._frequency

        def store(point: Point, x: _Complex) -> None:
            for part in range(2):
                of_part = point.moved({writer.kernel.axes[0]: ZERO + part})
                for expr, value in zip(self._parts, x, strict=True):
                    of_part.provide(expr, value)
                of_part.store_results()

        def store_block(position: Index, lanes: Lanes) -> None:
            self._turn_block(memory, lanes.pick(position, 0), block, ZERO)
            self._builder.loop(
                self._head.lanes.active,
                lambda lane: store(
                    self._in_line(lane, frequency, position, lanes), self._read(block, lane)
                ),
            )

        if self._width > 1 and frequency == writer.kernel.axes[-1]:
            writer.sweep(frequency.size, ZERO, frequency.size, self._width, store_block)
        else:
            self._crew.each(
                frequency.size,
                lambda at: store(self._head.moved({frequency: at}), self._read(memory, at)),
            )
