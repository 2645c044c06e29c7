"""What LLVM IR for Hexagon does differently: true alignment, and calls into `hvx.ll`."""

from __future__ import annotations

import re
from importlib import resources

from staged.ir import dtypes
from staged.ir.dtypes import FLOAT64
from staged.lower import loops
from staged.lower.llvm.emit import FunctionWriter, name_of, type_of, typed
from staged.lower.loops import Address, Value

_VECTOR, _BYTES = "<32 x i32>", 128
_FLOATS = "<32 x float>"
#: Each takes %a, %b and %c as floats, or %x as integers.
_ARITHMETIC = {
    "add": (2, f"fadd {_FLOATS} %a, %b"),
    "sub": (2, f"fsub {_FLOATS} %a, %b"),
    "mul": (2, f"fmul {_FLOATS} %a, %b"),
    "div": (2, f"fdiv {_FLOATS} %a, %b"),
    "sqrt": (1, f"call {_FLOATS} @llvm.sqrt.v32f32({_FLOATS} %a)"),
    "fma": (3, f"call {_FLOATS} @llvm.fmuladd.v32f32({_FLOATS} %a, {_FLOATS} %b, {_FLOATS} %c)"),
    "i_to_f": (1, f"sitofp {_VECTOR} %x to {_FLOATS}"),
    "u_to_f": (1, f"uitofp {_VECTOR} %x to {_FLOATS}"),
    "f_to_i": (1, f"fptosi {_FLOATS} %a to {_VECTOR}"),
    "f_to_u": (1, f"fptoui {_FLOATS} %a to {_VECTOR}"),
}


def vector_routines(scalarised: bool) -> str:
    """Arithmetic that LLVM must scalarise is not inlined, or each use would be 100 instructions."""
    lines = [resources.files(__package__).joinpath("hvx.ll").read_text()]
    for name, (count, instruction) in _ARITHMETIC.items():
        words, inlining = "xyz"[:count], "noinline" if scalarised else "alwaysinline"
        result = _VECTOR if name.startswith("f_to") else _FLOATS
        parameters = ", ".join(f"{_VECTOR} %{word}" for word in words)
        lines += [
            f"define internal {_VECTOR} @hvx_{name}({parameters}) {inlining} nounwind {{",
            *(
                f"  %{f} = bitcast {_VECTOR} %{w} to {_FLOATS}"
                for f, w in zip("abc", words, strict=False)
            ),
            f"  %result = {instruction}",
            f"  %bits = bitcast {result} %result to {_VECTOR}",
            f"  ret {_VECTOR} %bits\n}}\n",
        ]
    return "\n".join(lines)


class HexagonWriter(FunctionWriter):
    _scratch_alignment = _BYTES

    def _instruction(self, op: loops.Op) -> str:
        if op.name.startswith("hvx_"):
            return f"call {_VECTOR} @{op.name}({', '.join(map(typed, op.args))})"
        if op.name == "fma" and op.result.dtype == FLOAT64:  # LLVM would call a library.
            a, b, c = op.args
            return f"fadd {typed(c)}, {self._new(f'fmul {typed(a)}, {name_of(b)}')}"
        if op.name == "select" and dtypes.is_float(op.result.dtype):
            # As integers, or LLVM may pick the instructions for min and max, which lose NaN.
            word = f"i{8 * op.result.dtype.itemsize}"
            yes, no = (self._new(f"bitcast {typed(x)} to {word}") for x in op.args[1:])
            chosen = self._new(f"select {typed(op.args[0])}, {word} {yes}, {word} {no}")
            return f"bitcast {word} {chosen} to {type_of(op.result)}"
        if op.name == "sqrt" and op.result.dtype == FLOAT64:  # LLVM would call the C library's.
            self.declarations.add("declare double @__hexagon_sqrtdf2(double)")
            return f"call double @__hexagon_sqrtdf2({typed(op.args[0])})"
        return super()._instruction(op)

    def _for(self, loop: loops.For) -> None:
        """Only a loop that tests at its end becomes a hardware loop."""
        label, before, counter = f"for{next(self._numbers)}", self._block, loop.counter
        runs = self._new(f"icmp sgt {typed(loop.stop)}, 0")
        self.lines.append(f"  br i1 {runs}, label %{label}, label %{label}.end")
        start = len(self.lines)
        self._start(label)
        self._define(counter, f"phi i32 [0, %{before}], [%{label}.count, %{label}.next]")
        inside = {name_of(value): f"{name_of(value)}.inside" for value in loop.carried}

        def renamed(line: str) -> str:
            return re.sub(r"%v\d+(?![\d.])", lambda name: inside.get(name[0], name[0]), line)

        phis = [
            f"phi {type_of(value)} [{name_of(first)}, %{before}], "
            f"[{renamed(name_of(later))}, %{label}.next]"
            for value, first, later in zip(loop.carried, loop.initial, loop.updated, strict=True)
        ]
        for value, phi in zip(loop.carried, phis, strict=True):
            self._define(value, phi)
        self._body(loop.body)
        self.lines.append(f"  br label %{label}.next")
        self._start(f"{label}.next")
        self.lines.append(f"  %{label}.count = add nuw nsw {typed(counter)}, 1")
        more = self._new(f"icmp slt i32 %{label}.count, {name_of(loop.stop)}")
        self.lines.append(f"  br i1 {more}, label %{label}, label %{label}.end")
        self.lines[start:] = map(renamed, self.lines[start:]) if inside else self.lines[start:]
        self._start(f"{label}.end")
        for value, phi in zip(loop.carried, phis, strict=True):
            self._define(value, phi)

    def _access(self, address: Address) -> str:
        """A claim that is false makes HVX round the address down."""
        if address.aligned and address.active * address.memory.dtype.itemsize == _BYTES:
            return f"ptr {self._pointer(address)}, align {_BYTES}"
        return super()._access(address)

    def _load(self, result: Value, address: Address) -> str:
        dtype, nbytes = address.memory.dtype, address.active * address.memory.dtype.itemsize
        if result.lanes == 1 or nbytes == _BYTES:
            return super()._load(result, address)
        part = f"call {_VECTOR} @hvx_load(ptr {self._pointer(address)}, i32 {nbytes})"
        if dtype.itemsize < 4:
            widen = f"hvx_from_{dtype.kind}{8 * dtype.itemsize}"
            part = f"call {_VECTOR} @{widen}({_VECTOR} {self._new(part)})"
        kept = ", ".join(f"i32 {-(lane < address.active)}" for lane in range(result.lanes))
        return f"and {type_of(result)} {self._new(part)}, <{kept}>"

    def _store(self, address: Address, value: Value) -> None:
        size, stored = address.memory.dtype.itemsize, typed(value)
        if value.lanes == 1 or address.active * size == _BYTES:
            super()._store(address, value)
            return
        if size < 4:
            stored = f"{_VECTOR} {self._new(f'call {_VECTOR} @hvx_to_{8 * size}({stored})')}"
        place = f"ptr {self._pointer(address)}, i32 {address.active * size}"
        self.lines.append(f"  call void @hvx_store({place}, {stored})")
