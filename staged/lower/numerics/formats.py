"""Conversions between dtypes, and between a dtype's register and memory forms.

A value of a narrow dtype is held in a wider register, always exactly representable in its own
dtype: `rounded` restores that after each op.
"""

from __future__ import annotations

import enum
import math

from staged.ir import dtypes
from staged.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, UINT32, DType
from staged.lower.loops import Value, register_dtype
from staged.lower.numerics.bits import bits, is_nan, magnitude, sign_bit, with_sign_of

_SMALLEST_NORMAL_HALF = 2.0**-14
_HALF_REBIAS = (127 - 15) << 23


class HalfSupport(enum.Enum):
    """What a target's own float16 conversions can be trusted with."""

    NONE = "nothing: float16 is stored as 16-bit integers"
    EXACT = "values that need no rounding"
    ROUNDING = "rounding to nearest even as well"


def memory_dtype(dtype: DType, half: HalfSupport) -> DType:
    if dtype == BFLOAT16 or (dtype == FLOAT16 and half is HalfSupport.NONE):
        return dtypes.UINT16
    return dtypes.UINT8 if dtype == BOOL else dtype


def decoded(loaded: Value, dtype: DType) -> Value:
    """The value of `dtype` that a load from its memory form gave."""
    if loaded.dtype == register_dtype(dtype):
        return loaded
    if dtype == BOOL:
        return loaded.ne(0)
    if dtype == BFLOAT16:
        return (loaded << 16).bitcast(FLOAT32)
    size = loaded & 0x7FFF
    rebiased = (size << 13) + (size < 0x7C00).select(size.like(_HALF_REBIAS), 2 * _HALF_REBIAS)
    subnormal = size.bitcast(dtypes.INT32).convert(FLOAT32) * 2.0**-24
    positive = (size < 0x400).select(bits(subnormal), rebiased)
    return (positive | ((loaded & 0x8000) << 16)).bitcast(FLOAT32)


def encoded(value: Value, dtype: DType, memory: DType) -> Value:
    """What to store for a value of `dtype`."""
    if memory == dtype:
        return value
    if dtype == BOOL:
        return value.select(value.builder.constant(1, UINT32), 0)
    if dtype == BFLOAT16:
        return bits(value) >> 16
    size = magnitude(value)
    normal = (
        bits(size) - (size < math.inf).select(bits(size).like(_HALF_REBIAS), 2 * _HALF_REBIAS)
    ) >> 13
    subnormal = bits(size + 0.5) & 0x3FF
    return (size < _SMALLEST_NORMAL_HALF).select(subnormal, normal) | (sign_bit(value) >> 16)


def _drop_bits(x: Value, count: int) -> Value:
    """Rounds a float32 that is not NaN to nearest even, with `count` fewer bits of fraction."""
    raised = bits(x) + ((bits(x) >> count) & 1) + ((1 << (count - 1)) - 1)
    return (raised & (2**32 - (1 << count))).bitcast(FLOAT32)


def rounded(value: Value, dtype: DType, half: HalfSupport) -> Value:
    """Rounds, or wraps, a register's value to `dtype`."""
    if dtype == value.dtype:
        return value
    if dtypes.is_integer(dtype):
        spare = 32 - 8 * dtype.itemsize
        return (value << spare) >> spare
    if dtype == BFLOAT16:
        return is_nan(value).select(math.nan, _drop_bits(value, 16))
    if half is HalfSupport.ROUNDING:
        return value.builder.apply("round_half", value)
    # By hand, since Vulkan leaves the rounding mode open, and drivers delete a round trip.
    # The last place of 0.5 in float32 is that of a float16 subnormal.
    size = magnitude(value)
    nearest = (size < _SMALLEST_NORMAL_HALF).select((size + 0.5) - 0.5, _drop_bits(size, 13))
    nearest = (size < 65520.0).select(nearest, math.inf)
    return is_nan(value).select(math.nan, with_sign_of(nearest, value))


def converted(value: Value, source: DType, dtype: DType, half: HalfSupport) -> Value:
    register = register_dtype(dtype)
    if dtype == BOOL:
        return value.ne(0)
    if source == BOOL:
        return value.select(value.builder.constant(1, register), 0)
    if dtypes.is_float(source) and dtypes.is_integer(dtype):
        return _saturated(value, dtype)
    if source == FLOAT64 and dtype in dtypes.NARROW_FLOATS:
        value = _float32_rounded_to_odd(value)
    same_bits = dtypes.is_integer(register) and register.itemsize == value.dtype.itemsize
    return rounded(value.bitcast(register) if same_bits else value.convert(register), dtype, half)


def _saturated(x: Value, dtype: DType) -> Value:
    low, high = dtypes.extremes(dtype)
    inside = ((x >= float(low)) & (x < float(high + 1))).select(x, 0).convert(register_dtype(dtype))
    return (x >= float(high + 1)).select(high, (x < float(low)).select(low, inside))


def _float32_rounded_to_odd(x: Value) -> Value:
    """Keeps a trace of lost bits in the last one, so that a second rounding is still right."""
    nearest = x.convert(FLOAT32)
    back, size = magnitude(nearest.convert(FLOAT64)), magnitude(x)
    truncated = (back > size).select(bits(nearest) - 1, bits(nearest))
    return back.ne(size).select(truncated | 1, truncated).bitcast(FLOAT32)
