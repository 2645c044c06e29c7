"""The loop IR's matrices as the tile registers of Intel's AMX, which LLVM allocates."""

from __future__ import annotations

from staged.lower import loops
from staged.lower.llvm.emit import FunctionWriter, typed
from staged.lower.loops import Address, Opcode, Register


def _shape(value: Register) -> list[str]:
    """Its rows, and the bytes in each."""
    assert value.matrix is not None
    return [f"i16 {value.matrix.rows}", f"i16 {value.matrix.columns * value.dtype.itemsize}"]


class AmxWriter(FunctionWriter):
    """Writes one function for an x86-64 processor that multiplies matrices of bfloat16."""

    def _rows_at(self, address: Address) -> list[str]:
        pitch = address.pitch * address.memory.dtype.itemsize
        return [f"ptr {self._pointer(address)}", f"i64 {pitch}"]

    def _statement(self, statement: loops.Statement) -> None:
        match statement:
            case loops.Load(result, address) if result.matrix:
                # The right operand streams through level 1, and is hinted not to evict the left.
                name = "tileloaddt164" if result.matrix.use == "right" else "tileloadd64"
                arguments = *_shape(result), *self._rows_at(address)
                self._define(result, self._call("x86_amx", f"x86.{name}.internal", *arguments))
            case loops.Store(address, value) if value.matrix:
                arguments = *_shape(value), *self._rows_at(address), typed(value)
                self._add(self._call("void", "x86.tilestored64.internal", *arguments))
            case _:
                super()._statement(statement)

    def _instruction(self, op: loops.Op) -> str:
        if op.code is Opcode.ZERO_MATRIX:
            return self._call("x86_amx", "x86.tilezero.internal", *_shape(op.result))
        if op.code is Opcode.MATRIX_MUL_ADD:
            left, right, total = op.args
            operands = map(typed, (total, left, right))
            return self._call(
                "x86_amx", "x86.tdpbf16ps.internal", *_shape(total), _shape(left)[1], *operands
            )
        return super()._instruction(op)
