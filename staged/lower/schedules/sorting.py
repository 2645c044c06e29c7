"""Sorts each line of integers in scratch, by a bitonic network: the same steps whatever the data.

Level k leaves runs of 2^k keys, which rise and fall in turn. Its steps compare the keys whose
positions differ in one bit, from bit k - 1 down. A pass takes several steps in registers, and may
repeat one that is done, which changes nothing. A run that is to fall has its keys inverted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from staged.ir.index import ZERO, Index, volume
from staged.ir.sizes import ceil_div, doublings, most
from staged.lower.builder import Lanes
from staged.lower.kernel import positions_of
from staged.lower.loops import Opcode
from staged.lower.schedules.evaluation import Point, Writer
from staged.lower.schedules.lines import Crew
from staged.lower.values import Value, larger, smaller

_STEPS_PER_ELEMENT = 8


def sorting(writer: Writer) -> None:
    *outer, last = writer.kernel.axes
    per_task = writer.machine.grain // (_STEPS_PER_ELEMENT * last.size)
    crew = Crew(writer.builder, writer.builder.loop)
    writer.in_tasks(volume(outer), per_task, lambda row: sort_line(writer, row, crew))


def sort_line(writer: Writer, number: Index, crew: Crew) -> None:
    _Line(writer, crew).sort(writer.at(positions_of(writer.kernel.axes[:-1], number)))


class _Registers:
    """Neighbouring keys in vectors. Any bit of their positions may pick a lane, or a vector."""

    def __init__(self, vectors: list[Value], bits: Iterable[int]) -> None:
        self.vectors, self._builder, self._width = vectors, vectors[0].builder, vectors[0].lanes
        #: For each bit of a lane's number and then of a vector's, the bit of position that it is.
        self._bits, self._of_lanes = list(bits), self._width.bit_length() - 1

    def _pairs(self, place: int) -> list[tuple[int, int]]:
        step = 1 << place - self._of_lanes
        return [(at, at + step) for at in range(len(self.vectors)) if not at & step]

    def _shuffled(self, lanes: Iterable[int], *vectors: Value) -> Value:
        dtype = vectors[0].dtype
        return self._builder.emit(Opcode.SHUFFLE, dtype, self._width, *vectors, detail=tuple(lanes))

    def _trade(self, of_lane: int, of_vector: int) -> None:
        """Exchanges a bit that picks a lane with one that picks a vector."""
        bits, bit, width = self._bits, 1 << of_lane, self._width
        lower = [lane - bit + width if lane & bit else lane for lane in range(width)]
        for low, high in self._pairs(of_vector):
            pair = self.vectors[low], self.vectors[high]
            self.vectors[low] = self._shuffled(lower, *pair)
            self.vectors[high] = self._shuffled((lane + bit for lane in lower), *pair)
        bits[of_lane], bits[of_vector] = bits[of_vector], bits[of_lane]

    def merge(self, bits: range) -> None:
        """The steps for these bits, from the highest."""
        for bit in reversed(bits):
            if self._bits.index(bit) < self._of_lanes:
                spare = max(range(self._of_lanes, len(self._bits)), key=self._bits.__getitem__)
                self._trade(self._bits.index(bit), spare)
            for low, high in self._pairs(self._bits.index(bit)):
                pair = self.vectors[low], self.vectors[high]
                self.vectors[low], self.vectors[high] = smaller(*pair), larger(*pair)

    def invert(self, bits: Iterable[int]) -> None:
        """Inverts the keys whose positions have an odd number of these bits."""
        mask = sum(1 << self._bits.index(bit) for bit in bits if bit in self._bits)
        for at, x in enumerate(self.vectors):
            odd = [((at * self._width + n) & mask).bit_count() % 2 for n in range(self._width)]
            if any(odd):
                self.vectors[at] = x ^ self._builder.vector([x.like(-n) for n in odd], self._width)

    def in_order(self) -> list[Value]:
        """The vectors as they lie in memory."""
        bits, lanes = self._bits, self._of_lanes
        for place in (at for at in range(lanes) if bits[at] >= lanes):
            self._trade(place, min(range(lanes, len(bits)), key=bits.__getitem__))
        held = [
            sum((at >> n & 1) << bit for n, bit in enumerate(bits)) for at in range(2 ** len(bits))
        ]
        sources = np.argsort(held).reshape(-1, self._width)
        order = (sources[0] % self._width).tolist()
        vectors = [self.vectors[row[0] // self._width] for row in sources]
        return vectors if order == sorted(order) else [self._shuffled(order, x) for x in vectors]


class _Line:
    """The scratch of one line, filled up to a power of two with the last key, and its passes."""

    def __init__(self, writer: Writer, crew: Crew) -> None:
        self._writer, self._builder, self._crew = writer, writer.builder, crew
        (self._result,) = (expr for expr in writer.kernel.exprs if expr.op == "sorted")
        self._axis, machine, dtype = writer.kernel.axes[-1], writer.machine, self._result.dtype
        needed = doublings(self._axis.size)
        lanes = machine.lanes * 4 // dtype.itemsize if machine.is_simd else 1
        self._width = min(lanes, 2 ** (len(needed) - 1))
        self._lane_bits = self._width.bit_length() - 1
        #: How many steps a pass takes between its vectors, and how many bits a group of them spans.
        self._steps = min(3 if machine.is_simd else 2, len(needed) - self._lane_bits)
        self._bits = self._lane_bits + self._steps
        self._levels = sum(needed[self._bits :])
        self._groups = 1 + sum(2**at * flag for at, flag in enumerate(needed[self._bits :]))
        self._keys = crew.scratch(dtype, most(self._groups) << self._bits)

    def sort(self, row: Point) -> None:
        builder, levels = self._builder, self._levels
        self._load(row)
        if self._result.detail:
            self._level(ZERO + levels)
        else:
            self._crew.each(self._groups, self._first_levels)
            builder.loop(levels, lambda level: self._level(level + 1))

        def store(position: Index, lanes: Lanes) -> None:
            point = row.moved({self._axis: position}, lanes)
            point.provide(
                self._result, builder.load(self._keys, lanes.pick(position, 0), lanes.width)
            )
            point.store_results()

        self._sweep(store)

    def _sweep(self, body: Callable[[Index, Lanes], None]) -> None:
        size = self._axis.size
        if self._width > 1:
            self._writer.sweep(size, ZERO, size, self._width, body)
        else:
            self._crew.each(size, lambda at: body(at, Lanes()))

    def _load(self, row: Point) -> None:
        builder, width, dtype = self._builder, self._width, self._result.dtype
        last, used = (
            builder.constant(np.iinfo(dtype).max, dtype, width),
            ceil_div(self._axis.size, width),
        )

        def load(position: Index, lanes: Lanes) -> None:
            keys = row.moved({self._result.bound[0]: position}, lanes).value(self._result.args[0])
            keys = lanes.where_active(builder.splat(keys, width), last)
            builder.store(self._keys, lanes.pick(position, 0), keys)

        spare = self._groups * 2**self._steps - used
        self._crew.deal(spare, lambda at: builder.store(self._keys, (at + used) * width, last))
        self._sweep(load)

    def _pass(
        self,
        group: Index,
        level: Index,
        places: list[Index],
        work: Callable[[list[Value]], list[Value]],
    ) -> None:
        """For a group, `level` levels above those within one. A run that is all filling is left."""
        builder, size = self._builder, self._builder.value_of(self._axis.size)
        run = builder.value_of(group) >> builder.value_of(level)
        with builder.when(run << builder.value_of(level + self._bits) < size):
            self._update(places, -(run & 1).convert(self._result.dtype), work)

    def _update(
        self, places: list[Index], sign: Value, work: Callable[[list[Value]], list[Value]]
    ) -> None:
        keys = [self._builder.load(self._keys, place, self._width) for place in places]

        def signed(x: Value) -> Value:
            return x if self._result.detail else x ^ sign

        for place, x in zip(places, work(list(map(signed, keys))), strict=True):
            self._builder.store(self._keys, place, signed(x))

    def _neighbours(self, group: Index) -> list[Index]:
        return [(group * 2**self._steps + at) * self._width for at in range(2**self._steps)]

    def _first_levels(self, group: Index) -> None:
        def work(vectors: list[Value]) -> list[Value]:
            # Unsorted keys may count as lying anywhere, so the commonest steps get the vectors.
            keys = _Registers(vectors, [*range(self._steps, self._bits), *range(self._steps)])
            for level in range(1, self._bits + 1):
                keys.invert({level - 1, level} - {0})
                keys.merge(range(level))
            return keys.in_order()

        self._pass(group, ZERO, self._neighbours(group), work)

    def _level(self, level: Index) -> None:
        builder, steps, width = self._builder, self._steps, self._width

        def between(vectors: list[Value]) -> list[Value]:
            keys = _Registers(vectors, range(self._bits))
            keys.merge(range(self._lane_bits, self._bits))
            return keys.vectors

        def within(vectors: list[Value]) -> list[Value]:
            keys = _Registers(vectors, range(self._bits))
            keys.merge(range(self._bits))
            return keys.in_order()

        def far(turn: Index) -> None:
            stride = builder.value_of(1) << builder.value_of(level - turn * steps)

            def one(group: Index) -> None:
                number, count = builder.value_of(group), self._groups * 2**steps
                first = (number & -stride) * (2**steps - 1) + number
                places = [
                    builder.as_index(first + stride * at, count) * width for at in range(2**steps)
                ]
                self._pass(group, level, places, between)

            self._crew.each(self._groups, one)

        builder.loop((level + steps - 1) // steps, far)
        self._crew.each(
            self._groups,
            lambda group: self._pass(group, level, self._neighbours(group), within),
        )
