"""Writes loop IR. Equal instructions are shared, and invariant ones leave their loops.

Doing both here serves both emitters, and lets the CPU skip LLVM's IR optimiser.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import BOOL, DType
from staged.ir.index import ZERO, Atom, Axis, Clamp, Index, Remainder
from staged.lower import loops
from staged.lower.loops import Address, Matrix, Memory, Operand, Statement, Value, register_dtype


@dataclass
class _Block:
    #: Whether the block may not run, so that a load in it may be valid only there.
    conditional: bool = False
    #: Whether even arithmetic stays inside, so that a branch not taken costs nothing.
    is_branch: bool = False
    statements: list[Statement] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)


class VectorFloats(enum.Enum):
    """What the arithmetic of a target's float vectors can be trusted with."""

    EXACT = "it is IEEE's"
    APPROXIMATE = "it is an ulp or so off, even where the result could be exact"
    NONE = "there is none"


class NeedsScalars(Exception):
    """The target's vectors cannot do this, so the kernel is to be written without them."""


class Builder:
    def __init__(
        self,
        index_dtype: DType,
        floats: VectorFloats = VectorFloats.EXACT,
        keeps_subnormals: bool = False,
    ) -> None:
        self.index_dtype, self.floats, self.keeps_subnormals = index_dtype, floats, keeps_subnormals
        self._blocks = [_Block()]
        self._numbers = itertools.count()
        self._known: dict[Any, Value] = {}
        self._axes: dict[Axis, Value] = {}
        self._turns: list[tuple[Value, Value, int]] | None = None
        self._scratch: list[Memory] = []
        self._task, self._tasks = self._new_value(index_dtype, 1, 0), 1
        #: How many invocations run each task together. 0 where one runs it alone.
        self.workgroup = 0

    def tasks(self, count: int) -> Index:
        """Divides the launch into `count` independent tasks, and returns this one's number."""
        if self._turns is None:
            self._tasks = count
            return self.as_index(self._task, count)
        if not self.workgroup:
            return self._turn(ZERO + count)
        size, member = self.workgroup, self.member
        turn = self._turn((count + size - 1 - member) // size)
        return self.as_index(self.value_of(turn * size + member), count)

    def workgroups(self, count: int, size: int) -> Index:
        """The same, for tasks that each take `size` invocations, which know their `member`."""
        assert self.workgroup in (0, size)
        task = self.tasks(count) if self._turns is None else self._turn(ZERO + count)
        self.workgroup = size
        return task

    @property
    def member(self) -> Index:
        return self.as_index(self.emit("member", self.index_dtype, 1), self.workgroup)

    @property
    def is_parallel(self) -> bool:
        return self._turns is None or bool(self.workgroup)

    def _turn(self, trips: Index) -> Index:
        assert self._turns is not None
        counter = self._new_value(self.index_dtype, 1, len(self._blocks))
        self._turns.append((counter, self.value_of(trips), trips.high))
        self._blocks.append(_Block(conditional=trips.low < 1))
        return self.as_index(counter, trips.high)

    @contextmanager
    def tasks_in_turn(self) -> Iterator[None]:
        """Within it, `tasks` starts a loop, so that a whole schedule runs as part of one task."""
        self._turns = []
        yield
        (turn,), self._turns, body = self._turns, None, self._leave()
        self.add(loops.For(*turn, (), (), (), body))

    def scratch(self, dtype: DType, size: int, is_shared: bool = False) -> Memory:
        name = f"{'shared' if is_shared else 'scratch'}{len(self._scratch)}"
        self._scratch.append(Memory(name, dtype, size, True, is_shared))
        return self._scratch[-1]

    def add(self, statement: Statement) -> None:
        self._blocks[-1].statements.append(statement)

    def finish(self, name: str, buffers: Sequence[Memory]) -> loops.Loops:
        body, scratch = tuple(self._blocks[0].statements), tuple(self._scratch)
        return loops.Loops(
            name, tuple(buffers), scratch, self._task, self._tasks, body, self.workgroup
        )

    # Values

    def _new_value(self, dtype: DType, lanes: int, depth: int) -> Value:
        return Value(self, next(self._numbers), dtype, lanes, depth)

    def here(self, dtype: DType, lanes: int, matrix: Matrix | None = None) -> Value:
        """For the result of a statement that stays where it is added, and is never shared."""
        return Value(self, next(self._numbers), dtype, lanes, len(self._blocks) - 1, None, matrix)

    def emit_here(self, name: str, like: Value, *args: Value, detail: Any = None) -> Value:
        """An instruction that invocations run together, whose result has the type of `like`."""
        result = self.here(like.dtype, like.lanes, like.matrix)
        self.add(loops.Op(result, name, args, detail))
        return result

    def _define(
        self, key: Any, dtype: DType, lanes: int, depth: int, make: Callable[[Value], Statement]
    ) -> Value:
        value = self._known[key] = self._new_value(dtype, lanes, depth)
        self._blocks[depth].statements.append(make(value))
        self._blocks[depth].keys.append(key)
        return value

    def _outermost(self, args: Sequence[Value], is_load: bool = False) -> int:
        depth = max((arg.depth for arg in args), default=0)
        for at in range(len(self._blocks) - 1, depth, -1):
            if self._blocks[at].is_branch or (is_load and self._blocks[at].conditional):
                return at
        return depth

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Value:
        array = np.asarray(number, dtype)
        key = ("const", dtype, lanes, array.tobytes())
        if key not in self._known:
            value = self._define(key, dtype, lanes, 0, lambda v: loops.Op(v, "const", (), key[3]))
            value.constant = array[()]
        return self._known[key]

    def emit(self, name: str, dtype: DType, lanes: int, *args: Value, detail: Any = None) -> Value:
        key = (name, dtype, lanes, args, detail)
        if key not in self._known:
            depth = self._outermost(args)
            self._define(key, dtype, lanes, depth, lambda v: loops.Op(v, name, args, detail))
        return self._known[key]

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.constant is not None:
            return self.constant(value.constant, value.dtype, lanes)
        return self.emit("splat", value.dtype, lanes, value)

    def vector(self, elements: Sequence[Value], lanes: int) -> Value:
        """The last element fills any lanes that are left."""
        filled = [*elements, *[elements[-1]] * (lanes - len(elements))]
        return self.emit("vector", filled[0].dtype, lanes, *filled) if lanes > 1 else filled[0]

    def _matched(self, operands: Sequence[Operand], lanes: int = 1) -> list[Value]:
        """Numbers become constants of the others' dtype, and scalars fill the others' lanes."""
        values = [x for x in operands if isinstance(x, Value)]
        lanes = max(lanes, *(value.lanes for value in values))
        return [
            self.splat(x, lanes)
            if isinstance(x, Value)
            else self.constant(x, values[0].dtype, lanes)
            for x in operands
        ]

    def apply(self, name: str, *operands: Operand) -> Value:
        args = self._matched(operands)
        return self.emit(name, args[0].dtype, args[0].lanes, *args)

    def compare(self, name: str, left: Operand, right: Operand) -> Value:
        args = self._matched((left, right))
        return self.emit(name, BOOL, args[0].lanes, *args)

    def select(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        args = self._matched((chosen, otherwise), condition.lanes)
        if condition.constant is not None:
            return args[0] if condition.constant else args[1]
        lanes = args[0].lanes
        return self.emit("select", args[0].dtype, lanes, self.splat(condition, lanes), *args)

    def all_of(self, *conditions: Value) -> Value:
        """Of scalars. It is a constant where that is plain."""
        if any(condition.constant == np.False_ for condition in conditions):
            return self.constant(False, BOOL)
        unknown = [condition for condition in conditions if condition.constant is None]
        return functools.reduce(operator.and_, unknown) if unknown else self.constant(True, BOOL)

    def any(self, condition: Value) -> Value:
        return condition if condition.lanes == 1 else self.emit("any", BOOL, 1, condition)

    def across_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes of a vector, combined into a scalar."""
        width = vector.lanes
        for distance in (width >> step for step in range(1, width.bit_length())):
            swapped = tuple(lane ^ distance for lane in range(width))
            vector = combine(
                vector, self.emit("shuffle", vector.dtype, width, vector, detail=swapped)
            )
        return vector.lane(0)

    # Indices

    def as_index(self, value: Value, size: int) -> Index:
        """A run-time integer that is known to lie in [0, size)."""
        axis = Axis(f"v{value.number}", size)
        self._axes[axis] = value
        return axis.index

    def bind(self, axis: Axis, index: Index) -> None:
        self._axes[axis] = self.value_of(index)

    def value_of(self, index: Index | int) -> Value:
        index = ZERO + index
        terms = [(self._atom(atom), factor) for atom, factor in index.terms]
        total = None
        # Outer terms are summed first, so that their sum leaves the inner loops.
        for value, factor in sorted(terms, key=lambda term: term[0].depth):
            scaled = value if factor == 1 else value * factor
            total = scaled if total is None else total + scaled
        if total is None:
            return self.constant(index.constant, self.index_dtype)
        return total + index.constant if index.constant else total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Axis):
            return self._axes[atom]
        value = self.value_of(atom.inner)
        if isinstance(atom, Clamp):
            if atom.inner.low < atom.low:
                value = (value < atom.low).select(atom.low, value)
            return (
                (value > atom.high).select(atom.high, value)
                if atom.inner.high > atom.high
                else value
            )
        quotient = (self._unsigned(value) / atom.divisor).bitcast(self.index_dtype)
        return value - quotient * atom.divisor if isinstance(atom, Remainder) else quotient

    @staticmethod
    def _unsigned(value: Value) -> Value:
        return value.bitcast(dtypes.UINT64 if value.dtype == dtypes.INT64 else dtypes.UINT32)

    def within(self, index: Index, size: int) -> Value:
        """Whether `0 <= index < size`."""
        if index.low >= size or index.high < 0 or (index.low >= 0 and index.high < size):
            return self.constant(0 <= index.low < size, BOOL)
        return self._unsigned(self.value_of(index)) < size

    # Memory

    def _address(self, memory: Memory, index: Index, lanes: int, active: int) -> Address:
        offset = self.value_of(index - index.constant)
        return Address(memory, offset, index.constant, active, index.is_multiple_of(lanes))

    def load(self, memory: Memory, index: Index, lanes: int = 1, active: int = 0) -> Value:
        address = self._address(memory, index, lanes, active or lanes)
        dtype, key = register_dtype(memory.dtype), (address, lanes)
        if memory.written:
            return self.load_here(address, dtype, lanes)
        if key not in self._known:
            depth = self._outermost([address.offset], is_load=True)
            self._define(key, dtype, lanes, depth, lambda v: loops.Load(v, address))
        return self._known[key]

    def load_here(
        self, address: Address, dtype: DType, lanes: int, matrix: Matrix | None = None
    ) -> Value:
        self.add(loops.Load(value := self.here(dtype, lanes, matrix), address))
        return value

    def load_pairs(self, memory: Memory, index: Index, lanes: int = 1) -> Value:
        """16-bit elements, two to a lane."""
        address = self._address(memory, index, 2 * lanes, 2 * lanes)
        return self.load_here(address, dtypes.UINT32, lanes)

    def store(self, memory: Memory, index: Index, value: Value, active: int = 0) -> None:
        address = self._address(memory, index, value.lanes, active or value.lanes)
        self.add(loops.Store(address, value))

    def matrix_at(self, memory: Memory, index: Index, pitch: int) -> Address:
        return replace(self._address(memory, index, 1, 1), pitch=pitch)

    def raise_to(self, memory: Memory, index: Index, value: Value) -> None:
        """An atomic maximum with an int32 that is not negative."""
        with self.when(value > 0):
            self.atomic("max", memory, index, value)

    def atomic(self, op: str, memory: Memory, index: Index, value: Value) -> None:
        self.add(loops.Store(self._address(memory, index, 1, 1), value, op))

    def prefetch(self, memory: Memory, index: Index) -> None:
        self.add(loops.Prefetch(self._address(memory, index, 1, 1)))

    # Control flow

    def barrier(self) -> None:
        self.add(loops.Barrier())

    def _leave(self) -> tuple[Statement, ...]:
        block = self._blocks.pop()
        for key in block.keys:
            del self._known[key]
        return tuple(block.statements)

    def fold(
        self,
        trips: Index | int,
        initial: Sequence[Value],
        step: Callable[[Index, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """A loop that carries values. `step` maps the counter and the values to the next ones."""
        trips = ZERO + trips
        if trips.high <= 0 or trips.low == trips.high == 1:
            return list(step(ZERO, list(initial)) if trips.high == 1 else initial)
        return self.counted(
            self.value_of(trips),
            range(trips.low, trips.high + 1),
            initial,
            lambda counter, values: step(self.as_index(counter, trips.high), values),
        )

    def counted(
        self,
        stop: Value,
        possible: range,
        initial: Sequence[Value],
        step: Callable[[Value, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """The same, for a number of trips that is among those `possible`."""
        self._blocks.append(_Block(conditional=possible[0] < 1))
        counter = self.here(self.index_dtype, 1)
        carried = [self.here(value.dtype, value.lanes, value.matrix) for value in initial]
        stepped = step(counter, list(carried))
        updated = tuple(self.splat(v, c.lanes) for v, c in zip(stepped, carried, strict=True))
        body = self._leave()
        self.add(
            loops.For(counter, stop, possible[-1], tuple(carried), tuple(initial), updated, body)
        )
        for value in carried:
            value.depth -= 1
        return carried

    def loop(self, trips: Index | int, body: Callable[[Index], None]) -> None:
        def step(counter: Index, nothing: list[Value]) -> list[Value]:
            body(counter)
            return nothing

        self.fold(trips, [], step)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition.constant:
            yield
            return
        self._blocks.append(_Block(conditional=True, is_branch=True))
        yield
        body = self._leave()
        if condition.constant is None:
            self.add(loops.If(condition, body))
