"""Writes loop IR as LLVM IR. Plain text is thirty times faster to build than `llvmlite.ir`."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.sizes import room, round_up, varies
from staged.lower import loops
from staged.lower.llvm.dots import Pen, byte_dot, mask, pair_dot, type_in
from staged.lower.loops import Address, Atomic, Loops, Opcode, Register
from staged.targets.program import NativeKernel

_FLOAT_TYPES = {2: "half", 4: "float", 8: "double"}

#: Each op's instruction for floats, for signed integers, and for unsigned ones or booleans.
_BINARY = {
    Opcode.ADD: ("fadd", "add", "add"),
    Opcode.SUB: ("fsub", "sub", "sub"),
    Opcode.MUL: ("fmul", "mul", "mul"),
    Opcode.DIV: ("fdiv", "sdiv", "udiv"),
    Opcode.AND: ("", "and", "and"),
    Opcode.OR: ("", "or", "or"),
    Opcode.XOR: ("", "xor", "xor"),
    Opcode.SHL: ("", "shl", "shl"),
    Opcode.SHR: ("", "ashr", "lshr"),
    Opcode.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Opcode.NE: ("fcmp une", "icmp ne", "icmp ne"),
    Opcode.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Opcode.LE: ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {Opcode.SQRT: "sqrt", Opcode.FMA: "fmuladd"}
_SUMMING = Opcode.FMA, Opcode.DOT_PAIRS, Opcode.DOT_BYTES
_SUMS_OF_A_TILE = 8


def emit_module(writers: Sequence[FunctionWriter]) -> tuple[str, list[NativeKernel]]:
    declarations = sorted(set[str]().union(*(writer.declarations for writer in writers)))
    text = "\n".join([*(line for writer in writers for line in writer.lines), *declarations, ""])
    return text, [writer.kernel for writer in writers]


def _type(dtype: DType, lanes: int = 1) -> str:
    if dtypes.is_float(dtype):
        name = _FLOAT_TYPES[dtype.itemsize]
    else:
        name = "i1" if dtype == dtypes.BOOL else f"i{8 * dtype.itemsize}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def type_of(value: Register) -> str:
    return "x86_amx" if value.matrix else _type(value.dtype, value.lanes)


def name_of(value: Register) -> str:
    if value.constant is None:
        return f"%v{value.number}"
    if dtypes.is_float(value.dtype):  # LLVM spells every float by the bits of a double.
        text = "0x" + struct.pack(">d", value.constant).hex()
    else:
        text = str(int(value.constant))
    return text if value.lanes == 1 else f"splat ({_type(value.dtype)} {text})"


def typed(value: Register) -> str:
    return f"{type_of(value)} {name_of(value)}"


def phi(value: Register, first: str, before: str, later: str, loop: str) -> str:
    """`first` on coming from the block `before`, and `later` after each trip of `loop`."""
    return f"phi {type_of(value)} [{first}, %{before}], [{later}, %{loop}.next]"


def _bits_type(address: Address) -> str:
    """Masked accesses move integers, as processors have none for 16-bit floats."""
    return f"<{address.active} x i{8 * address.memory.dtype.itemsize}>"


def _conversion(source: DType, dtype: DType) -> str:
    widens, signed = dtype.itemsize > source.itemsize, "i" in (source.kind, dtype.kind)
    if dtypes.is_float(source) and dtypes.is_float(dtype):
        return "fpext" if widens else "fptrunc"
    if dtypes.is_float(source):
        return "fptosi" if signed else "fptoui"
    if dtypes.is_float(dtype):
        return "sitofp" if signed else "uitofp"
    return ("sext" if source.kind == "i" else "zext") if widens else "trunc"


def _is_tile(loop: loops.For) -> bool:
    return sum(value.lanes > 1 for value in loop.carried) >= _SUMS_OF_A_TILE


class FunctionWriter:
    """Writes one function as `lines` of LLVM IR. If private, only its own module can call it."""

    _scratch_alignment = 64
    #: Whether the processor reorders instructions by itself, and so needs no help from LLVM.
    _is_out_of_order = True

    def __init__(self, function: Loops, is_private: bool) -> None:
        self._linkage = "internal " * is_private
        self.declarations: set[str] = set()
        self._numbers = itertools.count()
        # The buffers are arguments of an inner function, where they can be marked as distinct.
        parameters = ", ".join(f"ptr noalias %{memory.name}" for memory in function.memories)
        name, task = function.name, typed(function.task)
        self._sizes, self._varies = function.sizes, bool(function.sizes) or function.measures
        parameters += ", ptr noalias %sizes" * bool(self._sizes)
        self.lines = [f"define internal void @{name}.body({parameters}, {task}) nounwind {{"]
        self._start("entry")
        self._body(function.body)
        self.lines += ["  ret void", "}", ""]
        scratch_bytes = self._entry_point(function)
        self.kernel = NativeKernel(name, function.tasks, scratch_bytes, tuple(self._sizes))

    def _entry_point(self, function: Loops) -> int:
        """Writes the function that `NativeKernel` describes, and returns its bytes of scratch."""
        self.lines.append(
            f"define {self._linkage}void @{function.name}"
            "(ptr %bases, ptr %places, ptr %scratch, i64 %task) nounwind {"
        )

        def entry(table: str, position: object, type: str) -> str:
            pointer = self._new(f"getelementptr i64, ptr {table}, i64 {position}")
            return self._new(f"load {type}, ptr {pointer}")

        pointers, scratch_bytes = [], 0
        for at in range(len(function.buffers)):
            base = entry("%bases", entry("%places", 2 * at, "i64"), "ptr")
            offset = entry("%places", 2 * at + 1, "i64")
            pointers.append(self._new(f"getelementptr i8, ptr {base}, i64 {offset}"))
        first_size, reads_sizes = 2 * len(function.buffers), bool(self._sizes)
        for memory in function.scratch:
            start: object = scratch_bytes
            if varies(scratch_bytes):
                start = entry("%places", first_size + len(self._sizes), "i64")
                self._sizes.append(scratch_bytes)
            pointers.append(self._new(f"getelementptr i8, ptr %scratch, i64 {start}"))
            size = room(memory.size) * memory.dtype.itemsize
            scratch_bytes += round_up(size, self._scratch_alignment)
        if reads_sizes:
            pointers.append(self._new(f"getelementptr i64, ptr %places, i64 {first_size}"))
        arguments = "".join(f"ptr {pointer}, " for pointer in pointers)
        index = type_of(function.task)
        task = "%task" if index == "i64" else self._new(f"trunc i64 %task to {index}")
        self._add(f"call void @{function.name}.body({arguments}{index} {task})")
        self.lines += ["  ret void", "}", ""]
        return scratch_bytes

    def _add(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def _new(self, instruction: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    @property
    def _pen(self) -> Pen:
        def keep(operand: str) -> None:
            self.declarations.add("declare void @llvm.fake.use(...)")
            self._add(f"call void (...) @llvm.fake.use({operand})")

        return Pen(self._new, self._call, keep)

    def _define(self, value: Register, instruction: str) -> None:
        self.lines.append(f"  {name_of(value)} = {instruction}")

    def _start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    def _jump(self, block: str, start: str = "") -> None:
        """Ends this block with a branch to `block`, and starts that one, or else `start`."""
        self._add(f"br label %{block}")
        self._start(start or block)

    def _branch(self, condition: str, taken: str, otherwise: str, start: str = "") -> None:
        self._add(f"br i1 {condition}, label %{taken}, label %{otherwise}")
        self._start(start or taken)

    def _body(self, body: Sequence[loops.Statement]) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, statement: loops.Statement) -> None:
        match statement:
            case loops.Op(result):
                self._define(result, self._instruction(statement))
            case loops.Load(result, address) if not address.pitch:
                self._define(result, self._load(result, address))
            case loops.Store(address, value, None) if not address.pitch:
                self._store(address, value)
            case loops.Store(address, value, Atomic.STORE):
                pointer = self._pointer(address)
                self._add(f"store atomic {typed(value)}, ptr {pointer} monotonic, align 4")
            case loops.Store(address, value, Atomic.MAX):
                pointer = self._pointer(address)
                self._new(f"atomicrmw max ptr {pointer}, {typed(value)} monotonic")
            case loops.Prefetch(address):
                self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
                pointer = self._pointer(address)
                self._add(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")
            case loops.For():
                self._for(statement)
            case loops.If(condition, nested):
                label = f"if{next(self._numbers)}"
                self._branch(name_of(condition), label, f"{label}.end")
                self._body(nested)
                self._jump(f"{label}.end")
            case _:
                raise loops.not_implemented(statement, "for LLVM")

    def _for(self, loop: loops.For) -> None:
        label, before, counter = f"for{next(self._numbers)}", self._block, loop.counter
        self._jump(label)
        self._define(counter, phi(counter, "0", before, f"%{label}.count", label))
        for value, first, later in zip(loop.carried, loop.initial, loop.updated, strict=True):
            self._define(value, phi(value, name_of(first), before, name_of(later), label))
        more = self._new(f"icmp slt {typed(counter)}, {name_of(loop.stop)}")
        self._branch(more, f"{label}.body", f"{label}.end")
        if _is_tile(loop) and self._is_out_of_order:
            # Unless it knows how hot the loop is, LLVM may spill sums for an epilogue's constants.
            self.lines[-2] += ', !prof !{!"branch_weights", i32 4096, i32 1}'
        self._trip(loop, label)
        self._jump(label, start=f"{label}.end")

    def _trip(self, loop: loops.For, label: str) -> None:
        """The loop's body, and then the counter's next value."""
        if _is_tile(loop) and self._needs_order(loop):
            self._in_order(loop.body)
        else:
            self._body(loop.body)
        self._jump(f"{label}.next")
        self._add(f"%{label}.count = add nuw nsw {typed(loop.counter)}, 1")

    def _needs_order(self, tile: loops.For) -> bool:
        has_bytes = any(getattr(s, "code", None) is Opcode.DOT_BYTES for s in tile.body)
        return self._is_out_of_order and (self._varies or has_bytes)

    def _in_order(self, body: Sequence[loops.Statement]) -> None:
        """Writes a label after each run of multiply-adds, as LLVM moves nothing across a label.

        Where strides vary, its scheduler runs short of integer registers. It then moves all of a
        trip's loads to the top and spills the sums, which takes up to four times as long. It does
        the same to a tile of bytes, and on Arm to one that widens its weights.
        """
        self.declarations.add("declare void @llvm.codeview.annotation(metadata)")
        for adds, run in itertools.groupby(body, lambda s: getattr(s, "code", None) in _SUMMING):
            self._body(list(run))
            if adds:
                self._add("call void @llvm.codeview.annotation(metadata !{})")

    def _instruction(self, op: loops.Op) -> str:
        first = op.args[0] if op.args else op.result
        type, operands = type_of(op.result), ", ".join(map(typed, op.args))
        if op.code in _BINARY:
            family = {"f": 0, "i": 1}.get(first.dtype.kind, 2)
            return f"{_BINARY[op.code][family]} {typed(first)}, {name_of(op.args[1])}"
        if op.code in _INTRINSICS:
            suffix = f"{f'v{first.lanes}' if first.lanes > 1 else ''}f{8 * first.dtype.itemsize}"
            callee = f"{type} @llvm.{_INTRINSICS[op.code]}.{suffix}"
            self.declarations.add(f"declare {callee}({', '.join([type] * len(op.args))})")
            return f"call {callee}({operands})"
        match op.code:
            case Opcode.SIZE:  # The low half of a word comes first on every processor.
                place = self._new(
                    f"getelementptr i64, ptr %sizes, i64 {self._sizes.index(op.detail)}"
                )
                return f"load {type}, ptr {place}, align 8, !invariant.load !{{}}"
            case Opcode.NEG:
                return f"fneg {operands}"
            case Opcode.SELECT:
                return f"select {operands}"
            case Opcode.BITCAST:
                return f"bitcast {operands} to {type}"
            case Opcode.CONVERT:
                return f"{_conversion(first.dtype, op.result.dtype)} {operands} to {type}"
            case Opcode.ROUND_HALF:
                half = _type(dtypes.FLOAT16, first.lanes)
                return f"fpext {half} {self._new(f'fptrunc {operands} to {half}')} to {type}"
            case Opcode.ANY:
                word = f"i{first.lanes}"
                return f"icmp ne {word} {self._new(f'bitcast {operands} to {word}')}, 0"
            case Opcode.LANE:
                return f"extractelement {operands}, i32 {op.detail}"
            case Opcode.SHUFFLE:
                return f"shufflevector {typed(first)}, {typed(op.args[-1])}, {mask(op.detail)}"
            case Opcode.DOT_PAIRS:
                return pair_dot(op.detail, list(map(typed, op.args)), self._pen)
            case Opcode.DOT_BYTES:
                return byte_dot(op.detail, first.lanes, list(map(typed, op.args)), self._pen)
            case Opcode.SPREAD_BYTES:
                halves = f"<{2 * first.lanes} x i16>"
                high = self._new(f"bitcast {operands} to {halves}")
                high = high if op.detail else self._new(f"shl {halves} {high}, splat (i16 8)")
                low = self._new(f"ashr {halves} {high}, splat (i16 8)")
                return f"bitcast {halves} {low} to {type}"
            case Opcode.SPLAT | Opcode.VECTOR:
                vector = "poison"
                for lane, x in enumerate(op.args):
                    vector = self._new(f"insertelement {type} {vector}, {typed(x)}, i32 {lane}")
                lanes = [0] * op.result.lanes if op.code is Opcode.SPLAT else range(op.result.lanes)
                return f"shufflevector {type} {vector}, {type} poison, {mask(lanes)}"
        raise loops.not_implemented(op, "for LLVM")

    def _pointer(self, address: Address) -> str:
        step = f"getelementptr {_type(address.memory.dtype)}, ptr"
        pointer = self._new(f"{step} %{address.memory.name}, {typed(address.offset)}")
        if address.displacement:
            pointer = self._new(f"{step} {pointer}, i64 {address.displacement}")
        return pointer

    def _access(self, address: Address) -> str:
        return f"ptr {self._pointer(address)}, align {address.memory.dtype.itemsize}"

    def _load(self, result: Register, address: Address) -> str:
        memory = address.memory
        if address.active > result.lanes:
            return f"load {type_of(result)}, {self._access(address)}"
        part, whole = _type(memory.dtype, address.active), _type(memory.dtype, result.lanes)
        if address.mask is None:
            instruction = f"load {part}, {self._access(address)}"
        else:
            instruction = self._masked_load(address, whole)
        if address.active < result.lanes:
            lanes = [min(lane, address.active) for lane in range(result.lanes)]
            loaded = self._new(instruction)
            instruction = f"shufflevector {part} {loaded}, {part} zeroinitializer, {mask(lanes)}"
        if memory.dtype != result.dtype:
            widen = _conversion(memory.dtype, result.dtype)
            instruction = f"{widen} {whole} {self._new(instruction)} to {type_of(result)}"
        return instruction

    def _store(self, address: Address, value: Register) -> None:
        dtype, stored = address.memory.dtype, name_of(value)
        part, whole = _type(dtype, address.active), _type(dtype, value.lanes)
        if dtype != value.dtype:
            stored = self._new(f"{_conversion(value.dtype, dtype)} {typed(value)} to {whole}")
        if address.active < value.lanes:
            active = mask(range(address.active))
            stored = self._new(f"shufflevector {whole} {stored}, {whole} poison, {active}")
        if address.mask is None:
            self._add(f"store {part} {stored}, {self._access(address)}")
            return
        bits = _bits_type(address)
        stored = self._new(f"bitcast {whole} {stored} to {bits}")
        self._add(self._masked("void", "store", address, before=[f"{bits} {stored}"]))

    def _masked_load(self, address: Address, type: str) -> str:
        bits = _bits_type(address)
        loaded = self._new(self._masked(bits, "load", address, after=[f"{bits} zeroinitializer"]))
        return f"bitcast {bits} {loaded} to {type}"

    def _masked(
        self,
        result: str,
        verb: str,
        address: Address,
        before: Sequence[str] = (),
        after: Sequence[str] = (),
    ) -> str:
        """A call of LLVM's masked load or store, with these arguments around the usual ones."""
        assert address.mask is not None
        size, pointer = address.memory.dtype.itemsize, self._pointer(address)
        arguments = [*before, f"ptr {pointer}", f"i32 {size}", typed(address.mask), *after]
        return self._call(result, f"masked.{verb}.v{address.active}i{8 * size}.p0", *arguments)

    def _call(self, result: str, intrinsic: str, *arguments: str) -> str:
        """Declares an intrinsic, and gives a call of it. Each argument is a type and a name."""
        callee = f"{result} @llvm.{intrinsic}"
        types = ", ".join(map(type_in, arguments))
        self.declarations.add(f"declare {callee}({types})")
        return f"call {callee}({', '.join(arguments)})"


class ArmWriter(FunctionWriter):
    """Writes one function for AArch64."""

    def _needs_order(self, tile: loops.For) -> bool:
        return True
