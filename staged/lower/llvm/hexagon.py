"""What LLVM IR for Hexagon does differently: true alignment, and calls into `hvx.ll`."""

from __future__ import annotations

import re
from importlib import resources

from staged.ir import dtypes
from staged.ir.dtypes import FLOAT64
from staged.lower import loops
from staged.lower.llvm.emit import FunctionWriter, name_of, phi, type_of, typed
from staged.lower.loops import Address, Opcode, Register

_VECTOR, _BYTES = "<32 x i32>", 128
_FLOATS = "<32 x float>"
_THREE_FLOATS = f"{_FLOATS} %a, {_FLOATS} %b, {_FLOATS} %c"
#: Each takes %a, %b and %c as floats, or %x as integers.
_ARITHMETIC = {
    Opcode.HVX_ADD: (2, f"fadd {_FLOATS} %a, %b"),
    Opcode.HVX_SUB: (2, f"fsub {_FLOATS} %a, %b"),
    Opcode.HVX_MUL: (2, f"fmul {_FLOATS} %a, %b"),
    Opcode.HVX_DIV: (2, f"fdiv {_FLOATS} %a, %b"),
    Opcode.HVX_SQRT: (1, f"call {_FLOATS} @llvm.sqrt.v32f32({_FLOATS} %a)"),
    Opcode.HVX_FMA: (3, f"call {_FLOATS} @llvm.fmuladd.v32f32({_THREE_FLOATS})"),
    Opcode.HVX_I_TO_F: (1, f"sitofp {_VECTOR} %x to {_FLOATS}"),
    Opcode.HVX_U_TO_F: (1, f"uitofp {_VECTOR} %x to {_FLOATS}"),
    Opcode.HVX_F_TO_I: (1, f"fptosi {_FLOATS} %a to {_VECTOR}"),
    Opcode.HVX_F_TO_U: (1, f"fptoui {_FLOATS} %a to {_VECTOR}"),
}


def vector_routines(scalarised: bool) -> str:
    """The LLVM IR of the routines that HVX code calls.

    If `scalarised`, arithmetic is not inlined, or each use would be 100 instructions.
    """
    lines = [resources.files(__package__).joinpath("hvx.ll").read_text()]
    as_float = {"x": "a", "y": "b", "z": "c"}
    for code, (count, instruction) in _ARITHMETIC.items():
        words, inlining = "xyz"[:count], "noinline" if scalarised else "alwaysinline"
        result = _VECTOR if code in (Opcode.HVX_F_TO_I, Opcode.HVX_F_TO_U) else _FLOATS
        parameters = ", ".join(f"{_VECTOR} %{word}" for word in words)
        lines += [
            f"define internal {_VECTOR} @{code}({parameters}) {inlining} nounwind {{",
            *(f"  %{as_float[w]} = bitcast {_VECTOR} %{w} to {_FLOATS}" for w in words),
            f"  %result = {instruction}",
            f"  %bits = bitcast {result} %result to {_VECTOR}",
            f"  ret {_VECTOR} %bits\n}}\n",
        ]
    return "\n".join(lines)


class HexagonWriter(FunctionWriter):
    """Writes one function for Hexagon, avoiding what LLVM compiles badly or wrongly there."""

    _scratch_alignment = _BYTES
    _is_out_of_order = False

    def _instruction(self, op: loops.Op) -> str:
        if op.code in _ARITHMETIC:
            return f"call {_VECTOR} @{op.code}({', '.join(map(typed, op.args))})"
        if op.code is Opcode.DOT_PAIRS:
            raise loops.not_implemented(op, "for Hexagon")
        if op.code is Opcode.FMA and op.result.dtype == FLOAT64:  # LLVM would call a library.
            a, b, c = op.args
            return f"fadd {typed(c)}, {self._new(f'fmul {typed(a)}, {name_of(b)}')}"
        if op.code is Opcode.SELECT and dtypes.is_float(op.result.dtype):
            # As integers, or LLVM may pick the instructions for min and max, which lose NaN.
            word = f"i{8 * op.result.dtype.itemsize}"
            yes, no = (self._new(f"bitcast {typed(x)} to {word}") for x in op.args[1:])
            chosen = self._new(f"select {typed(op.args[0])}, {word} {yes}, {word} {no}")
            return f"bitcast {word} {chosen} to {type_of(op.result)}"
        if op.code is Opcode.SQRT and op.result.dtype == FLOAT64:  # LLVM would call libm's.
            self.declarations.add("declare double @__hexagon_sqrtdf2(double)")
            return f"call double @__hexagon_sqrtdf2({typed(op.args[0])})"
        return super()._instruction(op)

    def _for(self, loop: loops.For) -> None:
        """Tests at the loop's end, since only such a loop becomes a hardware loop."""
        label, before, counter = f"for{next(self._numbers)}", self._block, loop.counter
        self._branch(self._new(f"icmp sgt {typed(loop.stop)}, 0"), label, f"{label}.end")
        start = len(self.lines)
        self._define(counter, phi(counter, "0", before, f"%{label}.count", label))
        # A carried value needs a phi in the loop and another after it, so the first is renamed.
        inside = {name_of(value): f"{name_of(value)}.inside" for value in loop.carried}

        def renamed(line: str) -> str:
            return re.sub(r"%v\d+(?![\d.])", lambda name: inside.get(name[0], name[0]), line)

        def carry() -> None:
            for value, first, later in zip(loop.carried, loop.initial, loop.updated, strict=True):
                updated = renamed(name_of(later))
                self._define(value, phi(value, name_of(first), before, updated, label))

        carry()
        self._trip(loop, label)
        more = self._new(f"icmp slt i32 %{label}.count, {name_of(loop.stop)}")
        self._branch(more, label, f"{label}.end", start=f"{label}.end")
        self.lines[start:] = map(renamed, self.lines[start:]) if inside else self.lines[start:]
        carry()

    def _access(self, address: Address) -> str:
        """Claims alignment only where it is proved: HVX would round a wrong address down."""
        if address.aligned and address.active * address.memory.dtype.itemsize == _BYTES:
            return f"ptr {self._pointer(address)}, align {_BYTES}"
        return super()._access(address)

    def _load(self, result: Register, address: Address) -> str:
        dtype, nbytes = address.memory.dtype, address.active * address.memory.dtype.itemsize
        if result.lanes == 1 or nbytes == _BYTES:
            return super()._load(result, address)
        part = f"call {_VECTOR} @hvx_load(ptr {self._pointer(address)}, i32 {nbytes})"
        if dtype.itemsize < 4:
            widen = f"hvx_from_{dtype.kind}{8 * dtype.itemsize}"
            part = f"call {_VECTOR} @{widen}({_VECTOR} {self._new(part)})"
        kept = ", ".join(f"i32 {-(lane < address.active)}" for lane in range(result.lanes))
        return f"and {type_of(result)} {self._new(part)}, <{kept}>"

    def _store(self, address: Address, value: Register) -> None:
        size, stored = address.memory.dtype.itemsize, typed(value)
        if value.lanes == 1 or address.active * size == _BYTES:
            super()._store(address, value)
            return
        if size < 4:
            stored = f"{_VECTOR} {self._new(f'call {_VECTOR} @hvx_to_{8 * size}({stored})')}"
        place = f"ptr {self._pointer(address)}, i32 {address.active * size}"
        self._add(f"call void @hvx_store({place}, {stored})")
