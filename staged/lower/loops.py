"""The loop IR: structured control flow over explicit vectors. Both emitters read it.

Registers hold bool, 32- and 64-bit integers, float32 and float64. Narrower types exist only in
buffers: a load widens, and a store narrows.

    const                          `detail` is the value's bytes
    add sub mul div neg sqrt       integer `div` truncates; its divisor is never 0 or -1
    fma                            `a * b + c`, rounded once or twice
    and or xor shl shr             `shr` follows the dtype's sign
    eq ne lt le select             only `ne` holds for NaN
    convert bitcast                a float converted to an integer is in range
    round_half                     to the nearest float16; only where the target has it
    dot_pairs                      `c` plus the products of the bfloat16 pairs in `a` and `b`
    any                            whether any lane of a boolean vector holds
    splat vector lane shuffle      `detail` is the lane, or the lanes, to take from its sources

Only in shaders:

    pack_halves unpack_halves      between two float32 lanes, exact in float16, and one word
    member                         this invocation's number in its workgroup
    subgroup subgroups leads       its subgroup's number, their count, and whether it is the first
    across_subgroup                `detail`, "add", "mul" or "max", over all of a subgroup
    zero_matrix matrix_mul_add     on matrices that a subgroup holds together
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from staged.errors import InternalError
from staged.ir import dtypes
from staged.ir.dtypes import DType

if TYPE_CHECKING:
    from staged.lower.builder import Builder


def register_dtype(dtype: DType) -> DType:
    if dtype == dtypes.BOOL or dtype.itemsize >= 4:
        return dtype
    return {"i": dtypes.INT32, "u": dtypes.UINT32}.get(dtype.kind, dtypes.FLOAT32)


class Matrix(NamedTuple):
    """The shape of a cooperative matrix. Unlike any other value, it may be float16."""

    #: "left", "right" or "total".
    use: str
    rows: int
    columns: int


@dataclass(eq=False)
class Value:
    """An SSA value. Its operators add instructions, and `==` is identity: use `eq` and `ne`."""

    builder: Builder = field(repr=False)
    number: int
    dtype: DType
    lanes: int
    #: How many blocks enclose its definition.
    depth: int
    #: Its value, in every lane, if it is a constant.
    constant: Any = None
    matrix: Matrix | None = None

    def __add__(self, other: Operand) -> Value:
        return self.builder.apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.apply("div", self, other)

    def __neg__(self) -> Value:
        return self.builder.apply("neg", self) if dtypes.is_float(self.dtype) else 0 - self

    def __and__(self, other: Operand) -> Value:
        return self.builder.apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.apply("xor", self, other)

    def __invert__(self) -> Value:
        return self ^ int(np.invert(np.zeros((), self.dtype)))

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.apply("shr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.compare("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.compare("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.compare("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.compare("le", other, self)

    def eq(self, other: Operand) -> Value:
        return self.builder.compare("eq", self, other)

    def ne(self, other: Operand) -> Value:
        return self.builder.compare("ne", self, other)

    def mul_add(self, factor: Operand, term: Operand) -> Value:
        if not dtypes.is_float(self.dtype):
            return self * factor + term
        return self.builder.apply("fma", self, factor, term)

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        return self.builder.select(self, chosen, otherwise)

    def like(self, number: float) -> Value:
        """A constant of this value's dtype."""
        return self.builder.constant(number, self.dtype)

    def convert(self, dtype: DType) -> Value:
        return (
            self if dtype == self.dtype else self.builder.emit("convert", dtype, self.lanes, self)
        )

    def bitcast(self, dtype: DType) -> Value:
        return (
            self if dtype == self.dtype else self.builder.emit("bitcast", dtype, self.lanes, self)
        )

    def lane(self, at: int) -> Value:
        return (
            self if self.lanes == 1 else self.builder.emit("lane", self.dtype, 1, self, detail=at)
        )

    def __bool__(self) -> bool:
        raise InternalError("a run-time value was used as a Python condition")

    def __str__(self) -> str:
        return f"%{self.number}" if self.constant is None else str(self.constant)


Operand: TypeAlias = Value | float


@dataclass(frozen=True)
class Memory:
    """One of the launch's buffers, or scratch: an invocation's own, or its workgroup's."""

    name: str
    dtype: DType
    size: int
    written: bool
    is_shared: bool = False


@dataclass(frozen=True)
class Address:
    """Elements `offset + displacement` and onwards. Lanes from `active` on are masked off.

    A load of twice as many 16-bit elements as it has lanes takes them in pairs.
    """

    memory: Memory
    offset: Value
    displacement: int
    active: int
    #: Whether the first element's position is a multiple of the vector's lanes.
    aligned: bool
    #: For a matrix, the distance from each of its rows to the next.
    pitch: int = 0

    def __str__(self) -> str:
        span = f" : {self.active}" if self.active > 1 else ""
        return f"{self.memory.name}[{self.offset} + {self.displacement}{span}]"


@dataclass(frozen=True)
class Op:
    result: Value
    name: str
    args: tuple[Value, ...]
    detail: Any = None


@dataclass(frozen=True)
class Load:
    result: Value
    address: Address


@dataclass(frozen=True)
class Store:
    address: Address
    value: Value
    #: For one word that other tasks use too: "store", or "max", "and" or "or" with what is there.
    atomic: str = ""


@dataclass(frozen=True)
class Prefetch:
    """A hint. It reads nothing, so it may point outside its buffer."""

    address: Address


@dataclass(frozen=True)
class Barrier:
    """Waits for all of the workgroup, and for what it wrote to shared scratch."""


@dataclass(frozen=True)
class For:
    """`counter` runs from 0 to `stop`, which is at most `most_trips`.

    `carried` starts as `initial`, becomes `updated` after each trip, and may be read afterwards.
    """

    counter: Value
    stop: Value
    most_trips: int
    carried: tuple[Value, ...]
    initial: tuple[Value, ...]
    updated: tuple[Value, ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class If:
    condition: Value
    body: tuple[Statement, ...]


Statement: TypeAlias = Op | Load | Store | Prefetch | Barrier | For | If


@dataclass(frozen=True, repr=False)
class Loops:
    """`body` runs once for each `task` below `tasks`, in any order and in parallel.

    With a `workgroup`, that many invocations run each task together.
    """

    name: str
    buffers: tuple[Memory, ...]
    scratch: tuple[Memory, ...]
    task: Value
    tasks: int
    body: tuple[Statement, ...]
    workgroup: int = 0

    def __repr__(self) -> str:
        memories = [
            f"{m.name}: {dtypes.name(m.dtype)}[{m.size}]" for m in self.buffers + self.scratch
        ]
        head = f"{self.name}({', '.join(memories)}) for each {self.task} < {self.tasks}"
        head += f", in workgroups of {self.workgroup}:" if self.workgroup else ":"
        return "\n".join([head, *_lines(self.body, "  ")])

    @property
    def shared_bytes(self) -> int:
        return sum(m.size * m.dtype.itemsize for m in self.scratch if m.is_shared)


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth."""
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)


def accesses(body: Sequence[Statement]) -> dict[Memory, list[Load | Store]]:
    found: dict[Memory, list[Load | Store]] = {}
    for statement in statements(body):
        if isinstance(statement, Load | Store):
            found.setdefault(statement.address.memory, []).append(statement)
    return found


def most_iterations(body: Sequence[Statement]) -> int:
    """An upper bound on the trips that one task makes through all of its loops."""
    total = 0
    for statement in body:
        if isinstance(statement, For):
            total += 1 + statement.most_trips * (1 + most_iterations(statement.body))
        elif isinstance(statement, If):
            total += most_iterations(statement.body)
    return total


def verify_loops(loops: Loops) -> None:
    """Checks that every value is defined where it is used, and that types agree."""

    def check(body: Sequence[Statement], visible: set[Value], last: Sequence[Value] = ()) -> None:
        for statement in body:
            if not visible.issuperset(_uses(statement)) or not _is_well_typed(statement):
                raise InternalError(f"{next(_lines([statement], ''), '')} is invalid in\n{loops}")
            if isinstance(statement, For):
                visible.update(statement.carried)
                check(statement.body, {*visible, statement.counter}, statement.updated)
            elif isinstance(statement, If):
                check(statement.body, set(visible))
            elif isinstance(statement, Op | Load):
                visible.add(statement.result)
        if not visible.issuperset(last):
            raise InternalError(f"a loop carries an undefined value in\n{loops}")

    check(loops.body, {loops.task})


def _uses(statement: Statement) -> Sequence[Value]:
    match statement:
        case Op():
            return statement.args
        case Store():
            return statement.address.offset, statement.value
        case For():
            return statement.stop, *statement.initial
        case If():
            return (statement.condition,)
        case Barrier():
            return ()
    return (statement.address.offset,)


def _is_well_typed(statement: Statement) -> bool:
    match statement:
        case Op(name="select"):
            return statement.args[0].dtype == dtypes.BOOL and _alike(*statement.args[1:])
        case Op(name="dot_pairs" | "matrix_mul_add"):
            return _alike(*statement.args[:2])
        case Op():
            return _alike(*statement.args)
        case Store(address=address, value=value):
            return address.memory.written and value.dtype == register_dtype(address.memory.dtype)
        case For():
            return all(map(_alike, statement.carried, statement.initial, statement.updated))
    return True


def _alike(*values: Value) -> bool:
    return all(x.dtype == values[0].dtype and x.lanes == values[0].lanes for x in values[1:])


def _declare(value: Value) -> str:
    if value.matrix:
        return f"{value}: {dtypes.name(value.dtype)}[{value.matrix.rows},{value.matrix.columns}]"
    return f"{value}: {dtypes.name(value.dtype)}{f'x{value.lanes}' if value.lanes > 1 else ''}"


def _lines(body: Sequence[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        match statement:
            case Op(result, name, args, detail) if name != "const":
                shown = [*args] if detail is None else [*args, detail]
                yield f"{indent}{_declare(result)} = {name}({', '.join(map(str, shown))})"
            case Load(result, address):
                yield f"{indent}{_declare(result)} = {address}"
            case Store(address, value, atomic):
                yield f"{indent}{address} = {f'atomic {atomic} ' if atomic else ''}{value}"
            case Prefetch(address):
                yield f"{indent}prefetch {address}"
            case Barrier():
                yield f"{indent}barrier"
            case If(condition, nested):
                yield f"{indent}if {condition}:"
                yield from _lines(nested, indent + "  ")
            case For(counter, stop, _, carried, initial, updated, nested):
                pairs = [f"{_declare(c)} = {i}" for c, i in zip(carried, initial, strict=True)]
                yield f"{indent}for {', '.join([f'{counter} < {stop}', *pairs])}:"
                yield from _lines(nested, indent + "  ")
                if carried:
                    yield f"{indent}  next {', '.join(map(str, updated))}"
