"""Writes loop IR as LLVM IR. Plain text is thirty times faster to build than `llvmlite.ir`."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.index import ceil_div
from staged.lower import loops
from staged.lower.loops import Address, Loops, Memory, Value
from staged.program import NativeKernel

_FLOAT_TYPES = {2: "half", 4: "float", 8: "double"}

#: For floats, signed integers, and unsigned integers or booleans.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {"sqrt": "sqrt", "fma": "fmuladd"}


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


def type_of(value: Value) -> str:
    return _type(value.dtype, value.lanes)


def name_of(value: Value) -> str:
    if value.constant is None:
        return f"%v{value.number}"
    if dtypes.is_float(value.dtype):  # LLVM spells every float by the bits of a double.
        text = "0x" + struct.pack(">d", value.constant).hex()
    else:
        text = str(int(value.constant))
    return text if value.lanes == 1 else f"splat ({_type(value.dtype)} {text})"


def typed(value: Value) -> str:
    return f"{type_of(value)} {name_of(value)}"


def _mask(lanes: Sequence[int]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _conversion(source: DType, dtype: DType) -> str:
    widens, signed = dtype.itemsize > source.itemsize, "i" in (source.kind, dtype.kind)
    if dtypes.is_float(source) and dtypes.is_float(dtype):
        return "fpext" if widens else "fptrunc"
    if dtypes.is_float(source):
        return "fptosi" if signed else "fptoui"
    if dtypes.is_float(dtype):
        return "sitofp" if signed else "uitofp"
    return ("sext" if source.kind == "i" else "zext") if widens else "trunc"


class FunctionWriter:
    """A private kernel can be called only from its own module."""

    _scratch_alignment = 64

    def __init__(self, function: Loops, is_private: bool) -> None:
        self._linkage = "internal " * is_private
        self.declarations: set[str] = set()
        self._numbers = itertools.count()
        self._block = "entry"
        # The buffers are arguments of an inner function, where they can be marked as distinct.
        memories = function.buffers + function.scratch
        parameters = ", ".join(f"ptr noalias %{memory.name}" for memory in memories)
        task = typed(function.task)
        self.lines = [
            f"define internal void @{function.name}.body({parameters}, {task}) nounwind {{",
            "entry:",
        ]
        self._body(function.body)
        self.lines += ["  ret void", "}", ""]
        self.kernel = NativeKernel(function.name, function.tasks, self._entry_point(function))

    def _entry_point(self, function: Loops) -> int:
        """Writes the function that `NativeKernel` describes, and returns its bytes of scratch."""
        self.lines.append(
            f"define {self._linkage}void @{function.name}"
            "(ptr %bases, ptr %places, ptr %scratch, i64 %task) nounwind {"
        )

        def entry(table: str, position: object, type: str) -> str:
            return self._new(
                f"load {type}, ptr {self._new(f'getelementptr i64, ptr {table}, i64 {position}')}"
            )

        pointers, scratch_bytes = [], 0
        for at in range(len(function.buffers)):
            base = entry("%bases", entry("%places", 2 * at, "i64"), "ptr")
            offset = entry("%places", 2 * at + 1, "i64")
            pointers.append(self._new(f"getelementptr i8, ptr {base}, i64 {offset}"))
        for memory in function.scratch:
            pointers.append(self._new(f"getelementptr i8, ptr %scratch, i64 {scratch_bytes}"))
            size = memory.size * memory.dtype.itemsize
            scratch_bytes += ceil_div(size, self._scratch_alignment) * self._scratch_alignment
        arguments = "".join(f"ptr {pointer}, " for pointer in pointers)
        index = type_of(function.task)
        task = "%task" if index == "i64" else self._new(f"trunc i64 %task to {index}")
        self.lines += [
            f"  call void @{function.name}.body({arguments}{index} {task})",
            "  ret void",
            "}",
            "",
        ]
        return scratch_bytes

    def _new(self, instruction: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def _define(self, value: Value, instruction: str) -> None:
        self.lines.append(f"  {name_of(value)} = {instruction}")

    def _start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    def _body(self, body: Sequence[loops.Statement]) -> None:
        for statement in body:
            match statement:
                case loops.Op(result, name) if name != "const":
                    self._define(result, self._instruction(statement))
                case loops.Load(result, address):
                    self._define(result, self._load(result, address))
                case loops.Store(address, value, "store"):
                    pointer = self._pointer(address)
                    self.lines.append(
                        f"  store atomic {typed(value)}, ptr {pointer} monotonic, align 4"
                    )
                case loops.Store(address, value, "max"):
                    self._new(
                        f"atomicrmw max ptr {self._pointer(address)}, {typed(value)} monotonic"
                    )
                case loops.Store(address, value):
                    self._store(address, value)
                case loops.Prefetch(address):
                    self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
                    pointer = self._pointer(address)
                    self.lines.append(
                        f"  call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)"
                    )
                case loops.For():
                    self._for(statement)
                case loops.If(condition, nested):
                    label = f"if{next(self._numbers)}"
                    self.lines.append(
                        f"  br {typed(condition)}, label %{label}, label %{label}.end"
                    )
                    self._start(label)
                    self._body(nested)
                    self.lines.append(f"  br label %{label}.end")
                    self._start(f"{label}.end")

    def _for(self, loop: loops.For) -> None:
        label, before, counter = f"for{next(self._numbers)}", self._block, loop.counter
        self.lines.append(f"  br label %{label}")
        self._start(label)
        phis = [(counter, "0", f"%{label}.count")]
        phis += zip(
            loop.carried, map(name_of, loop.initial), map(name_of, loop.updated), strict=True
        )
        for value, first, later in phis:
            self._define(
                value, f"phi {type_of(value)} [{first}, %{before}], [{later}, %{label}.next]"
            )
        more = self._new(f"icmp slt {typed(counter)}, {name_of(loop.stop)}")
        self.lines.append(f"  br i1 {more}, label %{label}.body, label %{label}.end")
        self._start(f"{label}.body")
        self._body(loop.body)
        self.lines.append(f"  br label %{label}.next")
        self._start(f"{label}.next")
        self.lines += [
            f"  %{label}.count = add nuw nsw {typed(counter)}, 1",
            f"  br label %{label}",
        ]
        self._start(f"{label}.end")

    def _instruction(self, op: loops.Op) -> str:
        first, type, operands = op.args[0], type_of(op.result), ", ".join(map(typed, op.args))
        if op.name in _BINARY:
            family = {"f": 0, "i": 1}.get(first.dtype.kind, 2)
            return f"{_BINARY[op.name][family]} {typed(first)}, {name_of(op.args[1])}"
        if op.name in _INTRINSICS:
            suffix = f"{f'v{first.lanes}' if first.lanes > 1 else ''}f{8 * first.dtype.itemsize}"
            callee = f"{type} @llvm.{_INTRINSICS[op.name]}.{suffix}"
            self.declarations.add(f"declare {callee}({', '.join([type] * len(op.args))})")
            return f"call {callee}({operands})"
        match op.name:
            case "neg":
                return f"fneg {operands}"
            case "select":
                return f"select {operands}"
            case "bitcast":
                return f"bitcast {operands} to {type}"
            case "convert":
                return f"{_conversion(first.dtype, op.result.dtype)} {operands} to {type}"
            case "round_half":
                half = _type(dtypes.FLOAT16, first.lanes)
                return f"fpext {half} {self._new(f'fptrunc {operands} to {half}')} to {type}"
            case "any":
                word = f"i{first.lanes}"
                return f"icmp ne {word} {self._new(f'bitcast {operands} to {word}')}, 0"
            case "lane":
                return f"extractelement {operands}, i32 {op.detail}"
            case "shuffle":
                return f"shufflevector {typed(first)}, {typed(op.args[-1])}, {_mask(op.detail)}"
            case "dot_pairs":
                pairs = f"<{2 * first.lanes} x bfloat>"
                callee = f"{type} @llvm.x86.avx512bf16.dpbf16ps.{32 * first.lanes}"
                self.declarations.add(f"declare {callee}({type}, {pairs}, {pairs})")
                a, b = (self._new(f"bitcast {typed(x)} to {pairs}") for x in op.args[:2])
                return f"call {callee}({typed(op.args[2])}, {pairs} {a}, {pairs} {b})"
        vector = "poison"
        for lane, element in enumerate(op.args):
            vector = self._new(f"insertelement {type} {vector}, {typed(element)}, i32 {lane}")
        lanes = [0] * op.result.lanes if op.name == "splat" else range(op.result.lanes)
        return f"shufflevector {type} {vector}, {type} poison, {_mask(lanes)}"

    def _pointer(self, address: Address) -> str:
        element = _type(address.memory.dtype)
        pointer = self._new(
            f"getelementptr {element}, ptr %{address.memory.name}, {typed(address.offset)}"
        )
        if address.displacement:
            pointer = self._new(
                f"getelementptr {element}, ptr {pointer}, i64 {address.displacement}"
            )
        return pointer

    def _access(self, address: Address) -> str:
        return f"ptr {self._pointer(address)}, align {address.memory.dtype.itemsize}"

    def _load(self, result: Value, address: Address) -> str:
        memory: Memory = address.memory
        if address.active > result.lanes:
            return f"load {type_of(result)}, {self._access(address)}"
        part, whole = _type(memory.dtype, address.active), _type(memory.dtype, result.lanes)
        instruction = f"load {part}, {self._access(address)}"
        if address.active < result.lanes:
            lanes = [min(lane, address.active) for lane in range(result.lanes)]
            loaded = self._new(instruction)
            instruction = f"shufflevector {part} {loaded}, {part} zeroinitializer, {_mask(lanes)}"
        if memory.dtype != result.dtype:
            widen = _conversion(memory.dtype, result.dtype)
            instruction = f"{widen} {whole} {self._new(instruction)} to {type_of(result)}"
        return instruction

    def _store(self, address: Address, value: Value) -> None:
        dtype, stored = address.memory.dtype, name_of(value)
        part, whole = _type(dtype, address.active), _type(dtype, value.lanes)
        if dtype != value.dtype:
            stored = self._new(f"{_conversion(value.dtype, dtype)} {typed(value)} to {whole}")
        if address.active < value.lanes:
            stored = self._new(
                f"shufflevector {whole} {stored}, {whole} poison, {_mask(range(address.active))}"
            )
        self.lines.append(f"  store {part} {stored}, {self._access(address)}")
