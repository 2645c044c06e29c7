"""Corrects each quotient and square root, which Vulkan and OpenCL allow to be a few ulp off.

A GPU multiplies by a reciprocal, and then `41 / 41` is less than 1. One step of Newton's method on
an exact residual restores every result that has an exact value, and rounds nearly all others as
IEEE does. The residual uses no multiply-add, since Vulkan does not promise a fused one.
"""

from __future__ import annotations

import math

from staged.ir import dtypes
from staged.lower import loops
from staged.lower.legalising.replay import Parts, Replay
from staged.lower.loops import Loops, Opcode
from staged.lower.numerics.bits import bits, format_of, is_finite, magnitude
from staged.lower.values import Value


def with_exact_quotients(function: Loops) -> Loops:
    if any(map(_is_rough, loops.statements(function.body))):
        return _Correcting(function, {}).run()
    return function


def _is_rough(statement: loops.Statement) -> bool:
    if not isinstance(statement, loops.Op) or not dtypes.is_float(statement.result.dtype):
        return False
    if statement.code is Opcode.DIV and (divisor := statement.args[1].constant) is not None:
        return abs(math.frexp(divisor)[0]) != 0.5 or abs(divisor) > 2.0**64
    return statement.code in (Opcode.DIV, Opcode.SQRT)


class _Correcting(Replay):
    """The rewrite in which each division and square root is followed by its correction."""

    def op(self, op: loops.Op) -> Parts:
        if not _is_rough(op):
            return super().op(op)
        return ((_quotient if op.code is Opcode.DIV else _root)(*map(self.value, op.args)),)


def _scale(x: Value) -> tuple[Value, Value]:
    """A power of two that takes `x` away from both ends of its range, and the inverse's root."""
    half = (format_of(x).bias + 1) // 2
    is_large, is_small = magnitude(x) > 2.0**half, magnitude(x) < 2.0**-half
    scale, root = (
        is_large.select(x.like(2.0**-n), is_small.select(x.like(2.0**n), 1))
        for n in (half, -half // 2)
    )
    return scale, root


def _quotient(a: Value, b: Value) -> Value:
    scale, _ = _scale(b)  # The reciprocal of a large divisor would be flushed to 0.
    a, b = a * scale, b * scale
    return _corrected(a / b, b, a, b.like(1) / b)


def _root(x: Value) -> Value:
    scale, back = _scale(x)
    rough = x.builder.apply(Opcode.SQRT, x * scale)
    return _corrected(rough, rough, x * scale, x.like(0.5) / rough) * back


def _corrected(rough: Value, factor: Value, product: Value, slope: Value) -> Value:
    """`rough`, moved so that times `factor` it gives `product`, where nothing is out of range."""
    form, residual = format_of(rough), product
    for x in _halves(rough):
        for y in _halves(factor):
            residual -= x * y
    better = rough + residual * slope
    # Below this, a part of the residual may have been flushed to 0.
    is_sound = magnitude(product) >= 2.0 ** (2 * form.fraction_bits + 4 - form.bias)
    return (is_sound & is_finite(better) & rough.ne(0)).select(better, rough)


def _halves(x: Value) -> tuple[Value, Value]:
    """Two parts of `x` that are so short that their products are exact."""
    dropped = format_of(x).fraction_bits // 2 + 1
    high = (bits(x) >> dropped << dropped).bitcast(x.dtype)
    return high, x - high
