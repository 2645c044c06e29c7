"""Run-time values with Python's operators, and the builder that those operators write to.

Equal instructions are shared, and those that do not change in a loop move out of it. Doing both
here serves both emitters, and lets the CPU skip LLVM's IR optimiser.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from staged.errors import InternalError
from staged.ir import dtypes
from staged.ir.dtypes import BOOL, DType
from staged.lower import loops
from staged.lower.loops import COMPARISONS, Address, Matrix, Opcode, Register, Statement


def _operator(op: Opcode, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    if swapped:
        return lambda a, b: a.builder.apply(op, b, a)
    return lambda a, b: a.builder.apply(op, a, b)


@dataclass(eq=False)
class Value(Register):
    """A register whose operators add instructions to its builder.

    `==` is identity. To compare at run time, use `eq` and `ne`.
    """

    builder: ValueBuilder = field(repr=False)
    #: How many blocks enclose its definition.
    depth: int

    __add__ = _operator(Opcode.ADD)
    __sub__ = _operator(Opcode.SUB)
    __rsub__ = _operator(Opcode.SUB, swapped=True)
    __mul__ = _operator(Opcode.MUL)
    __truediv__ = _operator(Opcode.DIV)
    __and__ = _operator(Opcode.AND)
    __or__ = _operator(Opcode.OR)
    __xor__ = _operator(Opcode.XOR)
    __lshift__ = _operator(Opcode.SHL)
    __rshift__ = _operator(Opcode.SHR)
    __lt__ = _operator(Opcode.LT)
    __le__ = _operator(Opcode.LE)
    __gt__ = _operator(Opcode.LT, swapped=True)
    __ge__ = _operator(Opcode.LE, swapped=True)
    eq = _operator(Opcode.EQ)
    ne = _operator(Opcode.NE)

    def __neg__(self) -> Value:
        return self.builder.apply(Opcode.NEG, self) if dtypes.is_float(self.dtype) else 0 - self

    def __invert__(self) -> Value:
        return self ^ int(np.invert(np.zeros((), self.dtype)))

    def mul_add(self, factor: Operand, term: Operand) -> Value:
        if not dtypes.is_float(self.dtype):
            return self * factor + term
        return self.builder.apply(Opcode.FMA, self, factor, term)

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        return self.builder.select(self, chosen, otherwise)

    def like(self, number: float) -> Value:
        """A constant of this value's dtype."""
        return self.builder.constant(number, self.dtype)

    def convert(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.builder.emit(Opcode.CONVERT, dtype, self.lanes, self)

    def as_number(self, dtype: DType) -> Value:
        """1 where this condition holds, and 0 elsewhere."""
        return self.select(self.builder.constant(1, dtype), 0)

    def bitcast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.builder.emit(Opcode.BITCAST, dtype, self.lanes, self)

    def lane(self, at: int) -> Value:
        if self.lanes == 1:
            return self
        return self.builder.emit(Opcode.LANE, self.dtype, 1, self, detail=at)

    def __bool__(self) -> bool:
        raise InternalError("a run-time value was used as a Python condition")


Operand: TypeAlias = Value | float


def larger(a: Value, b: Value) -> Value:
    """The larger of two integers."""
    return (a < b).select(b, a)


def smaller(a: Value, b: Value) -> Value:
    """The smaller of two integers."""
    return (a > b).select(b, a)


@dataclass
class _Block:
    """The body of the function, of a loop or of a branch, while it is being written."""

    #: If true, the block may not run. A load may be valid only in it, so none moves out.
    conditional: bool = False
    #: If true, not even arithmetic moves out, so that a branch not taken costs nothing.
    is_branch: bool = False
    statements: list[Statement] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)


class VectorFloats(enum.Enum):
    """How accurate the arithmetic of a target's float vectors is."""

    EXACT = "it is IEEE's"
    FLUSHING = "as EXACT, but a subnormal may become 0, even the product within a multiply-add"
    APPROXIMATE = "it is an ulp or so off, even where the result could be exact"
    NONE = "there is none"


class NeedsScalars(Exception):
    """Raised where a target's vectors cannot do an op. The kernel is then written without them."""


class ValueBuilder:
    """Writes instructions into nested blocks, each into the outermost one where it is valid."""

    def __init__(self, index_dtype: DType, floats: VectorFloats, keeps_subnormals: bool) -> None:
        self.index_dtype, self.floats, self.keeps_subnormals = index_dtype, floats, keeps_subnormals
        self.constants: dict[tuple[DType, int, bytes], Value] = {}
        self._blocks = [_Block()]
        self._numbers = itertools.count()
        self._known: dict[Any, Value] = {}

    def add(self, statement: Statement) -> None:
        self._blocks[-1].statements.append(statement)

    # Values

    def here(self, dtype: DType, lanes: int, matrix: Matrix | None = None) -> Value:
        """A new value in the current block, for a statement that is neither moved nor shared."""
        return Value(next(self._numbers), dtype, lanes, None, matrix, self, len(self._blocks) - 1)

    def emit_here(self, op: Opcode, like: Register, *args: Value, detail: Any = None) -> Value:
        """Adds an instruction that is neither moved nor shared. Its result has `like`'s type."""
        result = self.here(like.dtype, like.lanes, like.matrix)
        self.add(loops.Op(result, op, args, detail))
        return result

    def zero_matrix(self, rows: int, columns: int) -> Value:
        like = self.here(dtypes.FLOAT32, 1, Matrix("total", rows, columns))
        return self.emit_here(Opcode.ZERO_MATRIX, like, self.constant(0, dtypes.FLOAT32))

    def multiply_matrices(
        self, lefts: Sequence[Value], rights: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        """Adds each left matrix times each right one to its sum. The sums are in row order."""
        return [
            self.emit_here(Opcode.MATRIX_MUL_ADD, total, *pair, total)
            for pair, total in zip(itertools.product(lefts, rights), sums, strict=True)
        ]

    def _define(
        self, key: Any, dtype: DType, lanes: int, depth: int, make: Callable[[Value], Statement]
    ) -> Value:
        value = self._known[key] = Value(next(self._numbers), dtype, lanes, None, None, self, depth)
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
        key = (dtype, lanes, array.tobytes())
        if key not in self.constants:
            self.constants[key] = Value(next(self._numbers), dtype, lanes, array[()], None, self, 0)
        return self.constants[key]

    def emit(self, op: Opcode, dtype: DType, lanes: int, *args: Value, detail: Any = None) -> Value:
        """Adds an instruction as far out of the loops as it can go, or finds an equal one."""
        key = (op, dtype, lanes, args, detail)
        if key not in self._known:
            depth = self._outermost(args)
            self._define(key, dtype, lanes, depth, lambda v: loops.Op(v, op, args, detail))
        return self._known[key]

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.constant is not None:
            return self.constant(value.constant, value.dtype, lanes)
        return self.emit(Opcode.SPLAT, value.dtype, lanes, value)

    def vector(self, elements: Sequence[Value], lanes: int) -> Value:
        """A vector of these scalars. The last one fills any lanes that are left."""
        assert len(elements) <= lanes
        filled = [*elements, *[elements[-1]] * (lanes - len(elements))]
        return self.emit(Opcode.VECTOR, filled[0].dtype, lanes, *filled) if lanes > 1 else filled[0]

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

    def apply(self, op: Opcode, *operands: Operand) -> Value:
        args = self._matched(operands)
        dtype = BOOL if op in COMPARISONS else args[0].dtype
        return self.emit(op, dtype, args[0].lanes, *args)

    def select(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        args = self._matched((chosen, otherwise), condition.lanes)
        if condition.constant is not None:
            return args[0] if condition.constant else args[1]
        lanes = args[0].lanes
        return self.emit(Opcode.SELECT, args[0].dtype, lanes, self.splat(condition, lanes), *args)

    def all_of(self, *conditions: Value) -> Value:
        """Whether all these scalars hold. Conditions that are constants are folded."""
        if any(condition.constant == np.False_ for condition in conditions):
            return self.constant(False, BOOL)
        unknown = [condition for condition in conditions if condition.constant is None]
        return functools.reduce(operator.and_, unknown) if unknown else self.constant(True, BOOL)

    def any(self, condition: Value) -> Value:
        return condition if condition.lanes == 1 else self.emit(Opcode.ANY, BOOL, 1, condition)

    def across_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes of a vector, combined into a scalar."""
        width = vector.lanes
        for distance in (width >> step for step in range(1, width.bit_length())):
            swapped = tuple(lane ^ distance for lane in range(width))
            vector = combine(
                vector, self.emit(Opcode.SHUFFLE, vector.dtype, width, vector, detail=swapped)
            )
        return vector.lane(0)

    def load_shared(self, address: Address, lanes: int) -> Value:
        """A load from memory that is never written, so that it can be shared and leave loops."""
        dtype, key = loops.register_dtype(address.memory.dtype), (address, lanes)
        if key not in self._known:
            assert isinstance(address.offset, Value)
            depth = self._outermost([address.offset], is_load=True)
            self._define(key, dtype, lanes, depth, lambda v: loops.Load(v, address))
        return self._known[key]

    def load_here(
        self, address: Address, dtype: DType, lanes: int, matrix: Matrix | None = None
    ) -> Value:
        self.add(loops.Load(value := self.here(dtype, lanes, matrix), address))
        return value

    @contextmanager
    def only_loading(self) -> Iterator[Callable[[], None]]:
        """Holds back the arithmetic on what is loaded within it, until its function is called.

        A GPU goes on past a load, and waits only at the first use.
        """
        block, first, held = self._blocks[-1], len(self._blocks[-1].statements), list[Statement]()
        yield lambda: block.statements.extend(held)
        written, needed, late = block.statements[first:], set[Register](), set[Register]()
        for statement in reversed(written):
            if isinstance(statement, loops.Load):
                needed.add(statement.address.offset)
            elif not isinstance(statement, loops.Op):
                return
            elif statement.result in needed:
                needed.update(statement.args)
            else:
                late.add(statement.result)
        held += [x for x in written if isinstance(x, loops.Op) and x.result in late]
        block.statements[first:] = [x for x in written if getattr(x, "result", None) not in late]
        block.keys = [key for key in block.keys if self._known[key] not in late]
        self._known = {key: value for key, value in self._known.items() if value not in late}

    # Control flow

    def barrier(self) -> None:
        self.add(loops.Barrier())

    def enter(self, conditional: bool) -> None:
        """Starts the body of a loop. It is `conditional` if the loop may make no trip."""
        self._blocks.append(_Block(conditional))

    def leave(self) -> tuple[Statement, ...]:
        """Ends the current block, and returns its statements."""
        block = self._blocks.pop()
        for key in block.keys:
            del self._known[key]
        return tuple(block.statements)

    def counted(
        self,
        stop: Value,
        possible: range,
        initial: Sequence[Value],
        step: Callable[[Value, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """A loop of `stop` trips, a number in `possible`, whose `step` maps the carried values."""
        self.enter(conditional=possible[0] < 1)
        counter = self.here(self.index_dtype, 1)
        carried = [self.here(value.dtype, value.lanes, value.matrix) for value in initial]
        stepped = step(counter, list(carried))
        updated = tuple(self.splat(v, c.lanes) for v, c in zip(stepped, carried, strict=True))
        body = self.leave()
        self.add(
            loops.For(counter, stop, possible[-1], tuple(carried), tuple(initial), updated, body)
        )
        for value in carried:
            value.depth -= 1
        return carried

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition.constant:
            yield
            return
        self._blocks.append(_Block(conditional=True, is_branch=True))
        yield
        body = self.leave()
        if condition.constant is None:
            self.add(loops.If(condition, body))
