"""The layout of float32 and float64, and operations on their bits."""

from __future__ import annotations

import math
from dataclasses import dataclass

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.lower.values import Value


@dataclass(frozen=True)
class Format:
    """The bit layout of a float dtype, and the integer dtypes of the same width."""

    width: int
    fraction_bits: int
    bias: int
    signed: DType
    unsigned: DType


_FORMATS = {
    dtypes.FLOAT32: Format(32, 23, 127, dtypes.INT32, dtypes.UINT32),
    dtypes.FLOAT64: Format(64, 52, 1023, dtypes.INT64, dtypes.UINT64),
}


def format_of(x: Value) -> Format:
    return _FORMATS[x.dtype]


def bits(x: Value) -> Value:
    return x.bitcast(format_of(x).unsigned)


def sign_bit(x: Value) -> Value:
    return bits(x) & (1 << (format_of(x).width - 1))


def magnitude(x: Value) -> Value:
    return (bits(x) & ((1 << (format_of(x).width - 1)) - 1)).bitcast(x.dtype)


def with_sign_of(positive: Value, x: Value) -> Value:
    return (bits(positive) | sign_bit(x)).bitcast(x.dtype)


def is_nan(x: Value) -> Value:
    return x.ne(x)


def is_finite(x: Value) -> Value:
    return magnitude(x) < math.inf


def is_negative(x: Value) -> Value:
    return sign_bit(x).ne(0)


def nearest_integer(x: Value) -> Value:
    # Adding 2^fraction_bits pushes the fraction out. LLVM's own rounding may call libm.
    shift = 2.0 ** format_of(x).fraction_bits
    return (magnitude(x) < shift).select(with_sign_of((magnitude(x) + shift) - shift, x), x)


def floor(x: Value) -> Value:
    nearest = nearest_integer(x)
    return (nearest > x).select(nearest - 1, nearest)


def power_of_two(n: Value, like: Value) -> Value:
    form = format_of(like)
    return ((n + form.bias) << form.fraction_bits).bitcast(like.dtype)


def times_power_of_two(x: Value, n: Value) -> Value:
    """x * 2^n, in two steps, as 2^n itself may be out of range when the result is not."""
    return x * power_of_two(n >> 1, x) * power_of_two(n - (n >> 1), x)


def polynomial(x: Value, coefficients: list[float]) -> Value:
    """Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.mul_add(x, coefficient)
    return total
