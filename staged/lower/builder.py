"""The builder that schedules write with: tasks, loops and memory, all in terms of `Index`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from staged.ir import dtypes
from staged.ir.dtypes import BOOL, DType
from staged.ir.index import ZERO, Atom, Axis, Clamp, Index, Remainder
from staged.ir.sizes import (
    Symbol,
    fixed_part,
    is_within,
    least,
    maximum,
    minimum,
    most,
    room,
    symbols_in,
    varies,
)
from staged.ir.sizes.evaluation import Arithmetic, computed
from staged.lower import loops
from staged.lower.loops import Address, Atomic, Memory, Opcode, register_dtype
from staged.lower.values import Operand, Value, ValueBuilder, VectorFloats, larger, smaller

_T = TypeVar("_T")


@dataclass(frozen=True)
class Lanes:
    """A vector of `width` lanes, of which the first `active` hold elements.

    An index that involves `axis` has a different value in each of them. `active` may vary from call
    to call, but is never 0.
    """

    width: int = 1
    active: int = 1

    @property
    def axis(self) -> Axis:
        return Axis("lane", self.active)

    @property
    def numbers(self) -> range:
        """The lanes that may be active."""
        return range(min(most(self.active), self.width))

    def pick(self, index: Index, lane: int) -> Index:
        """What `index` is in one lane, or in the last that is active."""
        return index.substitute({self.axis: ZERO + minimum(lane, self.active - 1)})

    def where_active(self, value: Value, otherwise: Operand) -> Value:
        if self.active == self.width:
            return value
        assert isinstance(value.builder, Builder)
        return value.builder.first_lanes(self.active, self.width).select(value, otherwise)


SCALAR = Lanes()


def carrying_nothing(body: Callable[[_T], None]) -> Callable[[_T, list[Value]], list[Value]]:
    """Makes a loop's body into the step of a fold that has no values."""

    def step(item: _T, nothing: list[Value]) -> list[Value]:
        body(item)
        return nothing

    return step


def _floor_quotient(dividend: Value, divisor: Value) -> Value:
    return (dividend < 0).select(dividend - divisor + 1, dividend) / divisor


class Builder(ValueBuilder):
    """Writes one launch. It knows the range of each index, and leaves out needless clamps."""

    def __init__(self, index_dtype: DType, floats: VectorFloats, keeps_subnormals: bool) -> None:
        super().__init__(index_dtype, floats, keeps_subnormals)
        self._axes: dict[Axis, Value] = {}
        self._turns: list[tuple[Value, Value, int]] | None = None
        self._scratch: list[Memory] = []
        self._measured: dict[Symbol, Value] = {}
        #: Whatever must end when the function does.
        self._closing = ExitStack()
        self._task, self._tasks = self.here(index_dtype, 1), 1
        #: How many invocations run each task together. 0 where one runs it alone.
        self.workgroup = 0
        #: How many tasks keep the machine busy. 0 where idle ones cost next to nothing.
        self.enough_tasks = 0

    def tasks(self, count: int) -> Index:
        """Divides the launch into `count` independent tasks, and returns this one's number."""
        if self._turns is None:
            self._tasks = room(count)
            return self.as_index(self._task if self._tasks == count else self._share(count), count)
        if not self.workgroup:
            return self._turn(ZERO + count)
        size, member = self.workgroup, self.member
        turn = self._turn((count + size - 1 - member) // size)
        return self.as_index(self.value_of(turn * size + member), count)

    def _share(self, count: int) -> Value:
        """Shares out items whose `count` is measured, and so is unknown at the launch."""
        total = self.value_of(count)
        if not self.enough_tasks:
            self._closing.enter_context(self.when(self._task < total))
            return self._task
        self._tasks = minimum(self._tasks, self.enough_tasks)
        tasks = self.value_of(self._tasks)
        each = (total + tasks - 1) / tasks
        first = self._task * each
        trips = smaller(total - first, each)
        self.enter(conditional=True)
        counter = self.here(self.index_dtype, 1)
        loop = partial(loops.For, counter, trips, most(count), (), (), ())
        self._closing.callback(lambda: self.add(loop(self.leave())))
        return first + counter

    def workgroups(self, count: int, size: int) -> Index:
        """Like `tasks`, but `size` invocations run each task, each with its own `member`."""
        assert self.workgroup in (0, size)
        task = self.tasks(count) if self._turns is None else self._turn(ZERO + count)
        self.workgroup = size
        return task

    @property
    def member(self) -> Index:
        return self.as_index(self.emit(Opcode.MEMBER, self.index_dtype, 1), self.workgroup)

    @property
    def is_parallel(self) -> bool:
        """Whether tasks run at the same time, and not in turn on one thread."""
        return self._turns is None or bool(self.workgroup)

    def _turn(self, trips: Index) -> Index:
        assert self._turns is not None
        self.enter(conditional=least(trips.low) < 1)
        counter = self.here(self.index_dtype, 1)
        self._turns.append((counter, self.value_of(trips), most(trips.high)))
        return self.as_index(counter, trips.high)

    @contextmanager
    def tasks_in_turn(self) -> Iterator[None]:
        """Within it, `tasks` starts a loop, so that a whole schedule runs as part of one task."""
        self._turns = []
        yield
        turns, self._turns = self._turns, None
        for turn in reversed(turns):
            self.add(loops.For(*turn, (), (), (), self.leave()))

    def scratch(self, dtype: DType, size: int, is_shared: bool = False) -> Memory:
        name = f"{'shared' if is_shared else 'scratch'}{len(self._scratch)}"
        self._scratch.append(Memory(name, dtype, size, True, is_shared))
        return self._scratch[-1]

    def finish(self, name: str, buffers: Sequence[Memory]) -> loops.Loops:
        self._closing.close()
        body, memories = self.leave(), (tuple(buffers), tuple(self._scratch))
        known = tuple(self.constants.values())
        tasks = self._task, self._tasks
        return loops.Loops(
            name, *memories, *tasks, known, body, self.workgroup, bool(self._measured)
        )

    # Indices

    def as_index(self, value: Value, size: int) -> Index:
        """A run-time integer that is known to lie in [0, size)."""
        axis = Axis(f"v{value.number}", size)
        self._axes[axis] = value
        return axis.index

    def bind(self, axis: Axis, index: Index) -> None:
        """Gives a kernel's free `axis` the run-time value of `index`."""
        self._axes[axis] = self.value_of(index)

    def measure(self, symbol: Symbol, value: Value) -> None:
        """Gives a size that is measured from data its value."""
        self._measured[symbol] = value.convert(self.index_dtype)

    def _size(self, size: int) -> Value:
        """A size. The runtime computes it, unless it depends on one that is measured."""
        if not varies(size):
            return self.constant(size, self.index_dtype)
        if self._measured.keys().isdisjoint(symbols_in(size)):
            return self.emit(Opcode.SIZE, self.index_dtype, 1, detail=size)
        known: dict[Any, Value] = dict(self._measured)
        known.update(
            (s, self._size(s.size)) for s in sorted(set(symbols_in(size)) - known.keys(), key=repr)
        )

        def on_values(function: Callable[[Value, Value], Value]) -> Callable[[Any, Any], Value]:
            return lambda *pair: function(*(x if type(x) is Value else self._size(x) for x in pair))

        functions = operator.add, operator.mul, _floor_quotient, smaller, larger
        value: Value = computed(size, known, Arithmetic(*map(on_values, functions)))
        return value

    def value_of(self, index: Index | int) -> Value:
        index = ZERO + index
        terms = [(self._atom(atom), factor) for atom, factor in index.terms]
        total = None
        # Outer terms are summed first, so that their sum leaves the inner loops.
        for value, factor in sorted(terms, key=lambda term: term[0].depth):
            scaled = value if factor == 1 else value * self._size(factor)
            total = scaled if total is None else total + scaled
        if total is None:
            return self._size(index.constant)
        return total + self._size(index.constant) if index.constant else total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Axis):
            return self._axes[atom]
        value = self.value_of(atom.inner)
        if isinstance(atom, Clamp):
            if not is_within(atom.low, atom.inner.low):
                value = larger(value, self._size(atom.low))
            if not is_within(atom.inner.high, atom.high):
                value = smaller(value, self._size(atom.high))
            return value
        quotient = self._quotient(value, atom.inner, atom.divisor)
        is_remainder = isinstance(atom, Remainder)
        return value - quotient * self._size(atom.divisor) if is_remainder else quotient

    def _quotient(self, value: Value, index: Index, divisor: int) -> Value:
        if not varies(divisor):
            return (self._unsigned(value) / divisor).bitcast(self.index_dtype)
        # A true division: many processors take several times as long for one of 64 bits.
        is_short = max(most(index.high), most(divisor)) < 2**31
        pair = value, self._size(maximum(divisor, 1))
        a, b = (self._unsigned(x.convert(dtypes.INT32) if is_short else x) for x in pair)
        return (a / b).bitcast(dtypes.INT32 if is_short else value.dtype).convert(self.index_dtype)

    @staticmethod
    def _unsigned(value: Value) -> Value:
        return value.bitcast(dtypes.UINT64 if value.dtype == dtypes.INT64 else dtypes.UINT32)

    def within(self, index: Index, size: int) -> Value:
        """Whether `0 <= index < size`."""
        if index.is_outside(size) or index.is_inside(size):
            return self.constant(index.is_inside(size), BOOL)
        limit = self._unsigned(self._size(maximum(size, 0))) if varies(size) else size
        return self._unsigned(self.value_of(index)) < limit

    def first_lanes(self, count: int, width: int) -> Value:
        """A boolean vector that holds in the first `count` of its `width` lanes."""
        if not varies(count):
            return self.vector([self.constant(at < count, BOOL) for at in range(width)], width)
        numbers = self.vector([self.constant(at, dtypes.INT32) for at in range(width)], width)
        return numbers < self._size(count).convert(dtypes.INT32)

    # Memory

    def _address(self, memory: Memory, index: Index, lanes: int, active: int) -> Address:
        displacement = fixed_part(index.constant)
        offset, aligned = self.value_of(index - displacement), index.is_multiple_of(lanes)
        if varies(active):
            return Address(
                memory, offset, displacement, lanes, aligned, 0, self.first_lanes(active, lanes)
            )
        return Address(memory, offset, displacement, active, aligned)

    def load(self, memory: Memory, index: Index, lanes: int = 1, active: int = 0) -> Value:
        address = self._address(memory, index, lanes, active or lanes)
        if memory.written:
            return self.load_here(address, register_dtype(memory.dtype), lanes)
        return self.load_shared(address, lanes)

    def load_pairs(self, memory: Memory, index: Index, lanes: int = 1) -> Value:
        """Loads 16-bit elements, two to a lane."""
        address = self._address(memory, index, 2 * lanes, 2 * lanes)
        return self.load_here(address, dtypes.UINT32, lanes)

    def store(self, memory: Memory, index: Index, value: Value, active: int = 0) -> None:
        address = self._address(memory, index, value.lanes, active or value.lanes)
        self.add(loops.Store(address, value))

    def lane_by_lane(self, index: Index, lanes: Lanes, compute: Callable[[Index], Value]) -> Value:
        """A vector of `compute(index)` in each lane, or a scalar if the lanes have one index."""
        if lanes.axis not in index.axes:
            return compute(index)
        values = [compute(lanes.pick(index, lane)) for lane in lanes.numbers]
        return self.vector(values, lanes.width)

    def read(self, memory: Memory, index: Index, lanes: Lanes) -> Value:
        """Each lane's element: in one load where they are neighbours, and else one at a time."""
        if index.stride(lanes.axis) == 1:
            return self.load(memory, lanes.pick(index, 0), lanes.width, lanes.active)
        return self.lane_by_lane(index, lanes, lambda at: self.load(memory, at))

    def write(self, memory: Memory, index: Index, lanes: Lanes, value: Value) -> None:
        if index.stride(lanes.axis) == 1:
            self.store(memory, lanes.pick(index, 0), self.splat(value, lanes.width), lanes.active)
            return
        # An idle lane lands on the last active one's element, and so must be stored before it.
        for lane in lanes.numbers[:: -1 if varies(lanes.active) else 1]:
            self.store(memory, lanes.pick(index, lane), value.lane(lane))

    def matrix_at(self, memory: Memory, index: Index, pitch: int) -> Address:
        return replace(self._address(memory, index, 1, 1), pitch=pitch)

    def atomic(self, kind: Atomic, memory: Memory, index: Index, value: Value) -> None:
        self.add(loops.Store(self._address(memory, index, 1, 1), value, kind))

    def prefetch(self, memory: Memory, index: Index) -> None:
        self.add(loops.Prefetch(self._address(memory, index, 1, 1)))

    # Control flow

    def fold(
        self,
        trips: Index | int,
        initial: Sequence[Value],
        step: Callable[[Index, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """A loop that carries values. `step` maps the counter and the values to the next ones."""
        trips = ZERO + trips
        if most(trips.high) <= 0 or trips.low == trips.high == 1:
            return list(step(ZERO, list(initial)) if trips.high == 1 else initial)
        return self.counted(
            self.value_of(trips),
            range(least(trips.low), most(trips.high) + 1),
            initial,
            lambda counter, values: step(self.as_index(counter, trips.high), values),
        )

    def loop(self, trips: Index | int, body: Callable[[Index], None]) -> None:
        self.fold(trips, [], carrying_nothing(body))
