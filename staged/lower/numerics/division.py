"""Floor division and its remainder, with NumPy's results for every pair of operands."""

from __future__ import annotations

import functools
import math

from staged.ir import dtypes
from staged.lower.numerics.bits import (
    bits,
    floor,
    format_of,
    is_finite,
    is_nan,
    magnitude,
    times_power_of_two,
    with_sign_of,
)
from staged.lower.values import Value


def floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    return _of_floats(a, b) if dtypes.is_float(a.dtype) else _of_integers(a, b)


def _of_integers(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient and remainder, avoiding the divisions by 0 and -1 on which processors trap."""
    signed = a.dtype.kind == "i"
    divisor = (b.eq(0) | b.eq(-1) if signed else b.eq(0)).select(1, b)
    quotient = a / divisor
    rest = a - quotient * divisor
    if signed:
        below = rest.ne(0) & ((rest ^ b) < 0)
        quotient = b.eq(-1).select(-a, below.select(quotient - 1, quotient))
        rest = below.select(rest + b, rest)
    return b.eq(0).select(0, quotient), rest


def _of_floats(a: Value, b: Value) -> tuple[Value, Value]:
    rest = _truncated_remainder(a, b)
    below = rest.ne(0) & ((b < 0) ^ (rest < 0))
    exact = (a - rest) / b
    exact = below.select(exact - 1, exact)
    quotient = (exact - floor(exact) > 0.5).select(floor(exact) + 1, floor(exact))
    quotient = exact.eq(0).select(with_sign_of(a.like(0), a / b), quotient)
    rest = rest.eq(0).select(with_sign_of(a.like(0), b), below.select(rest + b, rest))
    return b.eq(0).select(a / b, quotient), rest


def _truncated_remainder(a: Value, b: Value) -> Value:
    """C's fmod, exactly: long division of the significands, a few bits at each step."""
    builder, form = a.builder, format_of(a)
    leading_one, spare = 1 << form.fraction_bits, form.width - form.fraction_bits - 1
    undefined = ~is_finite(a) | is_nan(b) | b.eq(0)
    divides = ~undefined & (magnitude(a) >= magnitude(b))

    def parts(x: Value) -> tuple[Value, Value]:
        word = bits(divides.select(magnitude(x), 1))
        normal = word >= leading_one
        significand = normal.select(word & (leading_one - 1) | leading_one, word)
        return significand, normal.select(word >> form.fraction_bits, 1)

    (dividend, higher), (divisor, lower) = parts(a), parts(b)

    def step(_: Value, values: list[Value]) -> list[Value]:
        rest, gap = values
        shift = (gap < spare).select(gap, spare)
        return [(rest << shift) - (rest << shift) / divisor * divisor, gap - shift]

    gap = higher - lower
    widest = functools.reduce(lambda x, y: (x > y).select(x, y), map(gap.lane, range(gap.lanes)))
    trips = (widest / spare + 1).bitcast(form.signed).convert(builder.index_dtype)
    rest, _ = builder.counted(trips, range(2 * form.bias // spare + 3), [dividend, gap], step)
    exponent = lower.bitcast(form.signed) - (form.bias + form.fraction_bits)
    size = times_power_of_two(rest.bitcast(form.signed).convert(a.dtype), exponent)
    return undefined.select(math.nan, divides.select(with_sign_of(size, a), a))
