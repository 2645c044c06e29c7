"""The loop IR: structured control flow over explicit vectors. Every emitter reads it.

Registers hold bool, 32- and 64-bit integers, float32 and float64. Narrower types exist only in
buffers: a load widens, and a store narrows.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from staged.errors import InternalError
from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.sizes import most


def register_dtype(dtype: DType) -> DType:
    """The dtype that holds a value of `dtype` between its load and its store."""
    if dtype == dtypes.BOOL or dtype.itemsize >= 4:
        return dtype
    return {"i": dtypes.INT32, "u": dtypes.UINT32}.get(dtype.kind, dtypes.FLOAT32)


@enum.unique
class Opcode(enum.Enum):
    """What an `Op` computes from its arguments a, b and c: lane by lane, unless it says otherwise.

    A member's value is its meaning. It prints as its name in lower case.
    """

    ADD = "a + b"
    SUB = "a - b"
    MUL = "a * b"
    DIV = "a / b. For integers it truncates, and b is never 0 or -1"
    NEG = "-a, of a float"
    SQRT = "the square root of a"
    FMA = "a * b + c, rounded once or twice"
    AND = "a & b"
    OR = "a | b"
    XOR = "a ^ b"
    SHL = "a << b"
    SHR = "a >> b, which keeps the sign of a signed dtype"
    EQ = "a == b"
    NE = "a != b, the only comparison that holds for NaN"
    LT = "a < b"
    LE = "a <= b"
    SELECT = "b where a holds, and c elsewhere"
    CONVERT = "a in the result's dtype. A float that becomes an integer is in range"
    BITCAST = "the bits of a, read as the result's type"
    ANY = "whether any lane of the boolean vector a holds"
    SPLAT = "a vector with the scalar a in every lane"
    VECTOR = "a vector with one scalar argument for each lane"
    LANE = "the lane of a whose number is `detail`"
    SHUFFLE = "the lanes of a, and then of b if there is one, whose numbers `detail` lists"

    SIZE = "the size `detail`, which the runtime computes for each call"
    # Only for processors that have the instruction.
    ROUND_HALF = "a rounded to the nearest float16, and held as float32"
    DOT_PAIRS = (
        "c plus two steps' products of the narrow floats in a and b, by the `PairDot` in `detail`"
    )
    DOT_BYTES = "c plus the products within each word of a and of b, by the `ByteDot` in `detail`"
    SPREAD_BYTES = "the even bytes of each word, or with `detail` the odd ones, as signed halves"

    # Only in shaders.
    PACK_HALVES = "one word of two float16, from two float32 lanes that need no rounding"
    UNPACK_HALVES = "two float32 lanes, from one word of two float16"
    MEMBER = "this invocation's number in its workgroup"
    SUBGROUP = "the number of this invocation's subgroup in its workgroup"
    SUBGROUPS = "how many subgroups the workgroup has"
    RANK = "this invocation's number in its subgroup, all of whose invocations must be active"
    BROADCAST = "the a of that invocation of the subgroup whose `RANK` is `detail`"
    LEADS = "whether this invocation is the first of its subgroup"
    ACROSS_SUBGROUP = "the a of a whole subgroup, combined by `detail`: 'add', 'mul' or 'max'"

    # Only in shaders, and for processors with matrix registers.
    ZERO_MATRIX = "a matrix filled with a, which is 0"
    MATRIX_MUL_ADD = "a @ b + c, of matrices. If a and b hold words, each is two bfloat16"

    # Only for Hexagon, whose vectors hold each float32 as its bits.
    HVX_ADD = "ADD on the bits of floats"
    HVX_SUB = "SUB on the bits of floats"
    HVX_MUL = "MUL on the bits of floats"
    HVX_DIV = "DIV on the bits of floats"
    HVX_SQRT = "SQRT on the bits of floats"
    HVX_FMA = "FMA on the bits of floats"
    HVX_I_TO_F = "CONVERT from int32 to the bits of a float"
    HVX_U_TO_F = "CONVERT from uint32 to the bits of a float"
    HVX_F_TO_I = "CONVERT from the bits of a float to int32"
    HVX_F_TO_U = "CONVERT from the bits of a float to uint32"

    # Enum's own hash is written in Python, and the builder hashes every instruction.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name.lower()


COMPARISONS = frozenset({Opcode.EQ, Opcode.NE, Opcode.LT, Opcode.LE})


class Atomic(enum.Enum):
    """What an atomic `Store` leaves in a word that other tasks use too."""

    STORE = "the value"
    MAX = "the larger of the word and the value, as int32"
    AND = "word & value. Only in shaders"
    OR = "word | value. Only in shaders"


class Matrix(NamedTuple):
    """The shape of a matrix, which one register or a whole subgroup holds. It may be float16."""

    #: "left", "right" or "total".
    use: str
    rows: int
    columns: int


@dataclass(eq=False)
class Register:
    """An SSA value, as emitters see it. `values.Value` adds the operators that write code."""

    number: int
    dtype: DType
    lanes: int
    #: Its value, in every lane, if it is a constant.
    constant: Any
    matrix: Matrix | None

    def __str__(self) -> str:
        return f"%{self.number}" if self.constant is None else str(self.constant)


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
    """`active` consecutive elements of `memory`, from `offset + displacement`.

    A load of twice as many 16-bit elements as it has lanes puts two in each lane.
    """

    memory: Memory
    offset: Register
    displacement: int
    active: int
    #: Whether the first element's position is a multiple of the vector's lanes.
    aligned: bool
    #: For a matrix, the distance from each of its rows to the next.
    pitch: int = 0
    #: If given, only the elements whose lanes hold in this boolean vector are touched.
    mask: Register | None = None

    def __str__(self) -> str:
        span = f" : {self.active}" if self.active > 1 else ""
        span += f" if {self.mask}" if self.mask is not None else ""
        return f"{self.memory.name}[{self.offset} + {self.displacement}{span}]"


@dataclass(frozen=True)
class Op:
    """Computes `result` from `args`. `detail` is a constant that some opcodes take."""

    result: Register
    code: Opcode
    args: tuple[Register, ...]
    detail: Any = None


@dataclass(frozen=True)
class Load:
    """Reads `result` from memory. Lanes that are not active become 0."""

    result: Register
    address: Address


@dataclass(frozen=True)
class Store:
    """Writes the active lanes of `value` to memory."""

    address: Address
    value: Register
    atomic: Atomic | None = None


@dataclass(frozen=True)
class Prefetch:
    """A hint to the cache. It reads nothing, so it may point outside its buffer."""

    address: Address


@dataclass(frozen=True)
class Barrier:
    """Waits for the whole workgroup, and makes its writes to shared scratch visible."""

    #: Whether that goes for its writes to buffers too, which may then overlap.
    covers_buffers: bool = False


@dataclass(frozen=True)
class Leave:
    """Ends the loop whose body it is in, where `condition` holds. That loop carries nothing."""

    condition: Register


@dataclass(frozen=True)
class For:
    """A loop whose `counter` runs from 0 up to `stop`, which is at most `most_trips`.

    `carried` starts as `initial`, becomes `updated` after each trip, and may be read afterwards.
    """

    counter: Register
    stop: Register
    most_trips: int
    carried: tuple[Register, ...]
    initial: tuple[Register, ...]
    updated: tuple[Register, ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class If:
    """Runs `body` only where the scalar `condition` holds."""

    condition: Register
    body: tuple[Statement, ...]


Statement: TypeAlias = Op | Load | Store | Prefetch | Barrier | Leave | For | If


@dataclass(frozen=True, repr=False)
class Loops:
    """One launch's function: `body` runs for each `task` below `tasks`, in any order.

    With a `workgroup`, that many invocations run each task together.
    """

    name: str
    buffers: tuple[Memory, ...]
    scratch: tuple[Memory, ...]
    task: Register
    tasks: int
    constants: tuple[Register, ...]
    body: tuple[Statement, ...]
    workgroup: int = 0
    #: Whether it computes sizes from data.
    measures: bool = False

    def __repr__(self) -> str:
        memories = [f"{m.name}: {dtypes.name(m.dtype)}[{m.size}]" for m in self.memories]
        head = f"{self.name}({', '.join(memories)}) for each {self.task} < {self.tasks}"
        head += f", in workgroups of {self.workgroup}:" if self.workgroup else ":"
        return "\n".join([head, *_lines(self.body, "  ")])

    @property
    def memories(self) -> tuple[Memory, ...]:
        return self.buffers + self.scratch

    @property
    def shared_bytes(self) -> int:
        return sum(most(m.size) * m.dtype.itemsize for m in self.scratch if m.is_shared)

    @property
    def sizes(self) -> list[int]:
        """The sizes that it must be passed, each once."""
        ops = (s for s in statements(self.body) if isinstance(s, Op) and s.code is Opcode.SIZE)
        return list(dict.fromkeys(op.detail for op in ops))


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


def most_steps(body: Sequence[Statement]) -> int:
    """An upper bound on the statements that one task executes."""
    nested = (x for x in body if isinstance(x, For | If))
    return len(body) + sum(getattr(x, "most_trips", 1) * most_steps(x.body) for x in nested)


def verify_loops(loops: Loops) -> None:
    """Checks that every value is defined where it is used, and that types agree."""

    def check(body: Sequence[Statement], visible: set[Register], last: Sequence[Register]) -> None:
        for statement in body:
            if not visible.issuperset(_uses(statement)) or not _is_well_typed(statement):
                raise InternalError(f"{next(_lines([statement], ''))} is invalid in\n{loops}")
            if isinstance(statement, For):
                visible.update(statement.carried)
                check(statement.body, {*visible, statement.counter}, statement.updated)
            elif isinstance(statement, If):
                check(statement.body, set(visible), ())
            elif isinstance(statement, Op | Load):
                visible.add(statement.result)
        if not visible.issuperset(last):
            raise InternalError(f"a loop carries an undefined value in\n{loops}")

    check(loops.body, {loops.task, *loops.constants}, ())


def not_implemented(statement: Statement, where: str) -> InternalError:
    """The error for a statement that an emitter or a rewrite has no translation for."""
    return InternalError(f"{next(_lines([statement], ''))} is not implemented {where}")


def _uses(statement: Statement) -> Sequence[Register]:
    match statement:
        case Op():
            return statement.args
        case Store():
            return *_address_uses(statement.address), statement.value
        case For():
            return statement.stop, *statement.initial
        case If() | Leave():
            return (statement.condition,)
        case Barrier():
            return ()
    return _address_uses(statement.address)


def _address_uses(address: Address) -> Sequence[Register]:
    return (address.offset, address.mask) if address.mask is not None else (address.offset,)


def _is_well_typed(statement: Statement) -> bool:
    match statement:
        case Op(code=Opcode.SELECT):
            return statement.args[0].dtype == dtypes.BOOL and _alike(*statement.args[1:])
        case Op(code=Opcode.DOT_PAIRS):  # Arm takes a scalar for b.
            return statement.args[0].dtype == statement.args[1].dtype
        case Op(code=Opcode.MATRIX_MUL_ADD):
            return _alike(*statement.args[:2])
        case Op(code=Opcode.DOT_BYTES):  # HVX and Arm take a scalar for b.
            return _alike(*statement.args[::2])
        case Op():
            return isinstance(statement.code, Opcode) and _alike(*statement.args)
        case Store(address=address, value=value):
            return address.memory.written and value.dtype == register_dtype(address.memory.dtype)
        case For():
            return all(map(_alike, statement.carried, statement.initial, statement.updated))
    return True


def _alike(*values: Register) -> bool:
    return all(x.dtype == values[0].dtype and x.lanes == values[0].lanes for x in values[1:])


def _declare(value: Register) -> str:
    if value.matrix:
        return f"{value}: {dtypes.name(value.dtype)}[{value.matrix.rows},{value.matrix.columns}]"
    return f"{value}: {dtypes.name(value.dtype)}{f'x{value.lanes}' if value.lanes > 1 else ''}"


def _lines(body: Sequence[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        match statement:
            case Op(result, code, args, detail):
                shown = [*args] if detail is None else [*args, detail]
                yield f"{indent}{_declare(result)} = {code}({', '.join(map(str, shown))})"
            case Load(result, address):
                yield f"{indent}{_declare(result)} = {address}"
            case Store(address, value, atomic):
                how = f"atomic {atomic.name.lower()} " if atomic else ""
                yield f"{indent}{address} = {how}{value}"
            case Prefetch(address):
                yield f"{indent}prefetch {address}"
            case Barrier():
                yield f"{indent}barrier"
            case Leave(condition):
                yield f"{indent}leave if {condition}"
            case If(condition, nested):
                yield f"{indent}if {condition}:"
                yield from _lines(nested, indent + "  ")
            case For(counter, stop, _, carried, initial, updated, nested):
                pairs = [f"{_declare(c)} = {i}" for c, i in zip(carried, initial, strict=True)]
                yield f"{indent}for {', '.join([f'{counter} < {stop}', *pairs])}:"
                yield from _lines(nested, indent + "  ")
                if carried:
                    yield f"{indent}  next {', '.join(map(str, updated))}"
