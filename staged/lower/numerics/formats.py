"""Conversions between dtypes, and between a dtype's register and memory forms.

A value of a narrow dtype is held in a wider register, always exactly representable in its own
dtype: `rounded` restores that after each op.
"""

from __future__ import annotations

import enum
import math

from staged.ir import dtypes
from staged.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT32, DType, is_bfloat16
from staged.lower.loops import Opcode, register_dtype
from staged.lower.numerics.bits import bits, is_nan, magnitude, sign_bit
from staged.lower.values import Value

# As the bits of a float32.
_SMALLEST_NORMAL_HALF, _SMALLEST_HALF, _INFINITY = (127 - 14) << 23, (127 - 24) << 23, 255 << 23
_ROUNDS_TO_INFINITY = 0x477FF000  # 65,520
_HALF_REBIAS = (127 - 15) << 23


class HalfSupport(enum.Enum):
    """Which values a target's own instructions convert to and from float16 correctly."""

    NONE = "nothing: float16 is stored as 16-bit integers"
    WIDENING = "as for NONE, but a shader's own instruction widens all except subnormals"
    ROUNDING = "all, with rounding to nearest even"


def memory_dtype(dtype: DType, half: HalfSupport) -> DType:
    if is_bfloat16(dtype) or (dtype == FLOAT16 and half is not HalfSupport.ROUNDING):
        return dtypes.UINT16
    return dtypes.UINT8 if dtype == BOOL else dtype


def decoded(loaded: Value, dtype: DType, half: HalfSupport = HalfSupport.NONE) -> Value:
    """The value of `dtype` that a load from its memory form gave."""
    if loaded.dtype == register_dtype(dtype):
        return loaded
    if dtype == BOOL:
        return loaded.ne(0)
    if is_bfloat16(dtype):
        return (loaded << 16).bitcast(FLOAT32)
    if half is HalfSupport.WIDENING:
        builder, words = loaded.builder, map(loaded.lane, range(loaded.lanes))
        pairs = (builder.emit(Opcode.UNPACK_HALVES, FLOAT32, 2, word) for word in words)
        rough = builder.vector([pair.lane(0) for pair in pairs], loaded.lanes)
        small = (loaded & 0x3FF).bitcast(dtypes.INT32).convert(FLOAT32) * 2.0**-24
        small = (bits(small) | (loaded & 0x8000) << 16).bitcast(FLOAT32)
        return (loaded & 0x7C00).eq(0).select(small, rough)
    if loaded.lanes == 1 and loaded.builder.keeps_subnormals:
        moved = ((loaded << 16).bitcast(dtypes.INT32) >> 3).bitcast(UINT32) & 0x8FFFE000
        scaled = bits(moved.bitcast(FLOAT32) * 2.0**112)
        return (loaded & 0x7C00).eq(0x7C00).select(scaled | _INFINITY, scaled).bitcast(FLOAT32)
    size = loaded & 0x7FFF
    rebiased = (size << 13) + (size < 0x7C00).select(size.like(_HALF_REBIAS), 2 * _HALF_REBIAS)
    subnormal = bits(size.bitcast(dtypes.INT32).convert(FLOAT32)) - (24 << 23)
    positive = (size < 0x400).select(size.eq(0).select(size, subnormal), rebiased)
    return (positive | ((loaded & 0x8000) << 16)).bitcast(FLOAT32)


def encoded(
    value: Value, dtype: DType, memory: DType, half: HalfSupport = HalfSupport.NONE
) -> Value:
    """What to store for a value of `dtype`."""
    if memory == dtype:
        return value
    if dtype == BOOL:
        return value.as_number(UINT32)
    if is_bfloat16(dtype):
        return bits(value) >> 16
    size = bits(magnitude(value))
    normal = (size - (size < _INFINITY).select(size.like(_HALF_REBIAS), 2 * _HALF_REBIAS)) >> 13
    if half is HalfSupport.WIDENING:  # The last place of 0.5 is that of a subnormal float16.
        subnormal = bits(magnitude(value) + 0.5) & 0x3FF
    else:
        subnormal = size.eq(0).select(size, (size & 0x7FFFFF | 1 << 23) >> _spare_bits(size))
    return (size < _SMALLEST_NORMAL_HALF).select(subnormal, normal) | (sign_bit(value) >> 16)


def _spare_bits(size: Value) -> Value:
    """How many of the low bits of a float32 lie below the last place of a float16."""
    count = 126 - (size >> 23)
    return (size >= _SMALLEST_NORMAL_HALF).select(13, (count > 23).select(23, count))


def _drop_bits(word: Value, count: Value | int) -> Value:
    """Rounds the bits of a float32 that is not NaN to nearest even, with `count` fewer."""
    unit = 1 << count if isinstance(count, int) else word.like(1) << count
    return (word + ((word >> count) & 1) + ((unit >> 1) - 1)) >> count << count


def rounded(value: Value, dtype: DType, half: HalfSupport) -> Value:
    """Rounds, or wraps, a register's value to `dtype`."""
    if dtype == value.dtype:
        return value
    if dtypes.is_integer(dtype):
        spare = 32 - 8 * dtype.itemsize
        return (value << spare) >> spare
    if is_bfloat16(dtype):
        return is_nan(value).select(math.nan, _drop_bits(bits(value), 16).bitcast(FLOAT32))
    if half is HalfSupport.ROUNDING:
        return value.builder.apply(Opcode.ROUND_HALF, value)
    size = bits(magnitude(value))
    if half is HalfSupport.WIDENING:
        small = bits(magnitude(value) + 0.5 - 0.5)
        nearest = (size < _SMALLEST_NORMAL_HALF).select(small, _drop_bits(size, 13))
    else:  # All in integers, as HVX's additions are not exact.
        tiny = (size > _SMALLEST_HALF - (1 << 23)).select(size.like(_SMALLEST_HALF), 0)
        nearest = (size < _SMALLEST_HALF).select(tiny, _drop_bits(size, _spare_bits(size)))
    nearest = (size < _ROUNDS_TO_INFINITY).select(nearest, _INFINITY) | sign_bit(value)
    return (size > _INFINITY).select(math.nan, nearest.bitcast(FLOAT32))


def converted(value: Value, source: DType, dtype: DType, half: HalfSupport) -> Value:
    register = register_dtype(dtype)
    if dtype == BOOL:
        return value.ne(0)
    if source == BOOL:
        return value.as_number(register)
    if dtypes.is_float(source) and dtypes.is_integer(dtype):
        return _saturated(value, dtype)
    if source == FLOAT64 and dtypes.is_narrow(dtype):
        value = _float32_rounded_to_odd(value)
    same_bits = dtypes.is_integer(register) and register.itemsize == value.dtype.itemsize
    return rounded(value.bitcast(register) if same_bits else value.convert(register), dtype, half)


def _saturated(x: Value, dtype: DType) -> Value:
    low, high = dtypes.extremes(dtype)
    inside = ((x >= float(low)) & (x < float(high + 1))).select(x, 0).convert(register_dtype(dtype))
    return (x >= float(high + 1)).select(high, (x < float(low)).select(low, inside))


def _float32_rounded_to_odd(x: Value) -> Value:
    """Narrows a float64, setting the last bit if any were lost, so it can be rounded again."""
    nearest = x.convert(FLOAT32)
    back, size = magnitude(nearest.convert(FLOAT64)), magnitude(x)
    truncated = (back > size).select(bits(nearest) - 1, bits(nearest))
    return back.ne(size).select(truncated | 1, truncated).bitcast(FLOAT32)
