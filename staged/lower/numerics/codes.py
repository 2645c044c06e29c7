"""Rounds a float to a short integer in a few instructions, where op by op it would take twenty."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from staged.ir import dtypes
from staged.ir.dtypes import FLOAT32, INT32, DType
from staged.ir.scalar import Expr
from staged.lower.loops import register_dtype
from staged.lower.numerics.bits import is_nan
from staged.lower.values import Value, VectorFloats

#: Added to a small float, this leaves no fraction, and the integer in the low bits.
_SHIFT, _SHIFT_BITS = 1.5 * 2**23, 0x4B400000
_USUAL_DIVISORS = 2.0**-60, 2.0**60


def _is_short(dtype: DType) -> bool:
    return dtypes.is_integer(dtype) and dtype.itemsize <= 2


def _is_short_integer(expr: Expr) -> bool:
    if expr.op == "constant":
        return bool(abs(expr.value) <= 2**16 and expr.value % 1 == 0)
    return expr.op == "convert" and _is_short(expr.args[0].dtype)


class Rounding(NamedTuple):
    """The expression `rint(x / divisor) + zero`, converted to `dtype`, which saturates."""

    x: Expr
    divisor: float | None
    zero: Expr | None
    dtype: DType

    @staticmethod
    def of(expr: Expr, has_fma: bool) -> Rounding | None:
        if expr.op != "convert" or not _is_short(expr.dtype) or expr.args[0].dtype != FLOAT32:
            return None
        (inner,), zero = expr.args, None
        if inner.op == "add" and _is_short_integer(inner.args[1]):
            inner, zero = inner.args
        if inner.op != "rint":
            return None
        (x,), (least, most) = inner.args, _USUAL_DIVISORS
        is_quotient = has_fma and x.op == "div" and x.args[1].op == "constant"
        if is_quotient and least < (divisor := float(x.args[1].value)) < most:
            return Rounding(x.args[0], divisor, zero, expr.dtype)
        return Rounding(x, None, zero, expr.dtype)

    def code(self, value_of: Callable[[Expr], Value]) -> Value:
        x, (lowest, highest) = value_of(self.x), map(float, dtypes.extremes(self.dtype))
        zero = x.like(0) if self.zero is None else value_of(self.zero)

        def before_rounding(code: float) -> Value:
            if zero.constant is not None:
                return x.like((code - zero.constant) * (self.divisor or 1))
            return (code - zero) * (self.divisor or 1)

        low, high = before_rounding(lowest), before_rounding(highest)
        inside = (x > low).select(x, low)  # NaN becomes `low`, and its code has to be 0.
        inside = is_nan(x).select(before_rounding(0), inside) if lowest else inside
        inside = (inside < high).select(inside, high)
        if self.divisor:  # A product and one correction give the quotient in a third of the time.
            guess = inside * (1 / self.divisor)
            inside = guess.mul_add(-self.divisor, inside).mul_add(1 / self.divisor, guess)
        if inside.lanes > 1 and x.builder.floats is VectorFloats.APPROXIMATE:
            code = (inside + zero + (0.5 - lowest)).convert(INT32) + int(lowest)
        elif zero.constant is None:
            code = (inside + _SHIFT).bitcast(INT32) + (zero.convert(INT32) - _SHIFT_BITS)
        else:
            code = (inside + _SHIFT).bitcast(INT32) + (int(zero.constant) - _SHIFT_BITS)
        return code.bitcast(register_dtype(self.dtype))
