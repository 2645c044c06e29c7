"""Multiplies words of small integers, by the instruction that their `Codes` name."""

from __future__ import annotations

from staged.ir.dtypes import INT32
from staged.lower.integers.words import Codes
from staged.lower.loops import Opcode
from staged.lower.values import Value
from staged.targets.dots import ByteDot


def parts_of(word: Value, codes: Codes) -> list[Value]:
    """A word of the right operand as one word for each on the left."""
    if codes.bits == 4:
        mask = 0x0F0F0F0F if codes.left_bits == 8 else 0x000F000F
        return [(word >> 4 * at if at else word) & mask for at in range(codes.parts)]
    if codes.parts == 1:
        return [word]
    emit = word.builder.emit
    return [emit(Opcode.SPREAD_BYTES, INT32, word.lanes, word, detail=at) for at in (0, 1)]


def multiply_add(left: Value, right: Value, total: Value, codes: Codes) -> Value:
    """`total` plus the products of the scalar word `left` with each lane of `right`."""
    builder, dot = left.builder, ByteDot.SDOT if codes.dot is ByteDot.SMMLA else codes.dot
    if dot is ByteDot.PLAIN:
        for shift in (24, 16, 8, 0):
            a, b = ((x << shift if shift else x) >> 24 for x in (left, right))
            total = a.mul_add(b, total)
        return total
    takes_scalar = dot in (ByteDot.VRMPY, ByteDot.SDOT)
    left = left if takes_scalar else builder.splat(left, right.lanes)
    pair = (right, left) if takes_scalar or codes.is_right_unsigned else (left, right)
    return builder.emit(Opcode.DOT_BYTES, INT32, right.lanes, *pair, total, detail=dot)
