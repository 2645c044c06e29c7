"""Trigonometric functions, within 4 ulp for every finite argument.

The argument is reduced as Payne and Hanek do: its integer significand is multiplied by just those
bits of 2/pi that decide the quadrant and the angle within it.
"""

from __future__ import annotations

import functools
import math

from staged.lower.numerics.bits import (
    bits,
    format_of,
    is_finite,
    is_nan,
    is_negative,
    magnitude,
    polynomial,
    sign_bit,
    with_sign_of,
)
from staged.lower.values import Value

_BITS = 1280
_HALF_PI_LESS_ONE = 0.5707963267948966192


@functools.cache
def _two_over_pi() -> int:
    """2/pi times 2^_BITS, by Machin's formula."""
    one = 1 << (_BITS + 64)

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(_BITS // 4))

    return (one << (_BITS + 1)) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


def _high_product(a: Value, b: Value) -> Value:
    half = 4 * a.dtype.itemsize
    mask = (1 << half) - 1
    lower = (a >> half) * (b & mask) + (((a & mask) * (b & mask)) >> half)
    middle = (a & mask) * (b >> half) + (lower & mask)
    return (a >> half) * (b >> half) + (lower >> half) + (middle >> half)


def _window(size: Value) -> list[Value]:
    """Three words of 2/pi, from the bit that is worth 2 once scaled by the exponent of `size`."""
    form = format_of(size)
    width = form.width
    # The table is read as if it began one word before the binary point.
    exponent = bits((size < 0.5).select(0.5, size)) >> form.fraction_bits
    start = exponent - (form.bias + form.fraction_bits + 2 - width)
    word, shift = start / width, start & (width - 1)
    count = (form.bias - form.fraction_bits - 1 + width) // width + 1
    table = [(_two_over_pi() >> (_BITS - at * width)) % 2**width for at in range(count + 3)]
    words = [start.like(entry) for entry in table[:4]]
    for at in range(1, count):
        words = [word.eq(at).select(table[at + k], old) for k, old in enumerate(words)]
    return [(words[k] << shift) | ((words[k + 1] >> 1) >> (width - 1 - shift)) for k in range(3)]


def _reduce(size: Value) -> tuple[Value, Value]:
    """q and r, with size = q pi/2 + r modulo 2 pi, and |r| <= pi/4."""
    form = format_of(size)
    width, leading_one = form.width, 1 << form.fraction_bits
    significand = (bits(size) & (leading_one - 1)) | leading_one
    first, second, third = _window(size)
    carried = _high_product(significand, third)
    low = significand * second + carried
    high = significand * first + _high_product(significand, second)
    # `low` is read as signed, so that an angle just below a quadrant does not cancel.
    high = (low < carried).select(high + 1, high) + (low >> (width - 1))
    quadrant = (high + (1 << (width - 3))) >> (width - 2)
    high = high - (quadrant << (width - 2))
    upper, lower = (part.bitcast(form.signed).convert(size.dtype) for part in (high, low))
    # What converting `high` lost, and what pi/2 has beyond 1, go in before the last rounding.
    lost = (high.bitcast(form.signed) - upper.convert(form.signed)).convert(size.dtype)
    rest = lower.mul_add(2.0**-width, lost)
    small_part = upper.mul_add(_HALF_PI_LESS_ONE, rest * (math.pi / 2))
    angle = (upper + small_part) * 2.0 ** (2 - width)
    small = size < 0.78
    return small.select(0, quadrant), small.select(size, angle)


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    square, count = r * r, 4 if format_of(r).width == 32 else 8
    odd = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, count + 1)]
    even = [(-1) ** k / math.factorial(2 * k) for k in range(count + 2)]
    return (r * square).mul_add(polynomial(square, odd), r), polynomial(square, even)


def _sine_in_quadrant(x: Value, quadrants_ahead: int) -> Value:
    quadrant, r = _reduce(magnitude(x))
    quadrant = quadrant + quadrants_ahead
    value = (quadrant & 1).eq(0).select(*_sine_and_cosine(r))
    flipped = bits(value) ^ ((quadrant >> 1) << (format_of(x).width - 1))
    return is_finite(x).select(flipped.bitcast(x.dtype), math.nan)


def sin(x: Value) -> Value:
    return (bits(_sine_in_quadrant(x, 0)) ^ sign_bit(x)).bitcast(x.dtype)


def cos(x: Value) -> Value:
    return _sine_in_quadrant(x, 1)


def tan(x: Value) -> Value:
    quadrant, r = _reduce(magnitude(x))
    # r + (sin r - r cos r) / cos r, so that rounding errors touch only the smaller term.
    terms = range(1, 6 if format_of(x).width == 32 else 10)
    series = [(-1) ** (k + 1) * 2 * k / math.factorial(2 * k + 1) for k in terms]
    tangent = r + r * r * r * polynomial(r * r, series) / _sine_and_cosine(r)[1]
    value = (quadrant & 1).eq(0).select(tangent, x.like(-1) / tangent)
    return is_finite(x).select((bits(value) ^ sign_bit(x)).bitcast(x.dtype), math.nan)


def atan2(y: Value, x: Value) -> Value:
    steep = magnitude(y) > magnitude(x)
    small = steep.select(magnitude(x), magnitude(y))
    large = steep.select(magnitude(y), magnitude(x))
    both_infinite, scale = small.eq(math.inf), (large > 1).select(x.like(0.25), 1)
    small = both_infinite.select(1, small * scale)
    large = (both_infinite | large.eq(0)).select(1, large * scale)
    # Above 1/2, the angle is measured from pi/4, and the subtraction is exact.
    upper = small * 2 > large
    u = upper.select(small - large, small) / upper.select(small + large, large)
    series = [(-1) ** k / (2 * k + 1) for k in range(1, 12 if format_of(x).width == 32 else 26)]
    angle = (u * u * u).mul_add(polynomial(u * u, series), u)
    angle = upper.select(angle + math.pi / 4, angle)
    angle = steep.select(math.pi / 2 - angle, angle)
    angle = is_negative(x).select(math.pi - angle, angle)
    return (is_nan(x) | is_nan(y)).select(math.nan, with_sign_of(magnitude(angle), y))
