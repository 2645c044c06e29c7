"""exp, log and the functions built on them, within 4 ulp in float32 and float64.

None relies on a fused multiply-add, which Vulkan does not promise. Series are Taylor's unless
stated, with as many terms as the format needs.
"""

from __future__ import annotations

import math
from fractions import Fraction

from staged.lower.numerics.bits import (
    bits,
    floor,
    format_of,
    is_finite,
    is_nan,
    magnitude,
    polynomial,
    power_of_two,
    times_power_of_two,
    with_sign_of,
)
from staged.lower.values import Value, VectorFloats

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")
_LN10 = Fraction("2.302585092994045684017991454684364207601101488628773")

# -log(erfc(x)) / x - 1 from 0 to 4, where erf rounds to 1 in float32: a minimax fit, weighted so
# that erf's relative error is at most 4e-9.
ERFC_EXPONENT = [
    0.12837917, 0.636619382, 0.10277783, -0.0191530631, -0.000160397425, 0.00166702878,
    -0.000632837565, 0.000117641468, -9.256287e-06,
]  # fmt: skip
# log(erfc(x)) + x^2 for x from 1 to 6, where erf rounds to 1 in float64, mapped to [-1, 1]: a
# Chebyshev fit made in 60-digit arithmetic, with an error of 2.5e-17.
_SCALED_ERFC = [
    -1.8624374021481738, -0.6652489709129766, 0.20779340786106157, -0.0816509097178572,
    0.03412841107971968, -0.014384548328888422, 0.005953704477141584, -0.0023739973006794987,
    0.0008935765716880319, -0.00030781940159072446, 9.090101551597176e-05,
    -1.847528986000811e-05, -1.4780737118311842e-06, 4.56839762190763e-06,
    -3.4204246659666945e-06, 1.91269798607734e-06, -9.165507592535276e-07,
    3.918923288527924e-07, -1.2999681259733388e-07, 1.8848830089033838e-08,
    -2.1580142736303587e-09, 4.710840527099266e-09, 4.521416204583651e-09,
    -7.240824974515327e-09, 2.247276352107439e-09,
]  # fmt: skip

Pair = tuple[Value, Value]  # A number as the sum of a float and a far smaller one.


def _terms(x: Value, in_float32: int, in_float64: int) -> range:
    return range(in_float32 if format_of(x).width == 32 else in_float64)


def _in_two_parts(number: Fraction, x: Value) -> tuple[float, float]:
    """`number` as a sum. The first part is so short that its product with any exponent is exact."""
    scale = 1 << (15 if format_of(x).width == 32 else 40)
    high = Fraction(round(number * scale), scale)
    return float(high), float(number - high)


def _exp_limits(x: Value) -> tuple[float, float]:
    """The arguments below which exp rounds to 0, and at which it has overflowed."""
    form = format_of(x)
    return -(form.bias + form.fraction_bits) * math.log(2), (form.bias + 2) * math.log(2)


def _reduce(x: Value, correction: Value | None = None) -> tuple[Value, Value]:
    """n and exp(r) - 1, where x = n log(2) + r."""
    whole, n = _nearest_multiple(x, 1 / math.log(2))
    high, low = _in_two_parts(_LN2, x)
    r = n.mul_add(-low, n.mul_add(-high, x))
    r = r if correction is None else r + correction
    tail = polynomial(r, [1 / math.factorial(k + 2) for k in _terms(x, 6, 12)])
    return whole, (r * r).mul_add(tail, r)


def _nearest_multiple(x: Value, factor: float) -> tuple[Value, Value]:
    """The whole number nearest to `x * factor`, as an integer and as a float.

    It must be no larger than a float's exponent can be.
    """
    form = format_of(x)
    if x.lanes > 1 and x.builder.floats is VectorFloats.APPROXIMATE:
        whole = x.mul_add(factor, 256.5).convert(form.signed) - 256
        return whole, whole.convert(x.dtype)
    shift = 1.5 * 2.0**form.fraction_bits
    shifted = x.mul_add(factor, shift)
    return (bits(shifted) - bits(x.like(shift))).bitcast(form.signed), shifted - shift


def exp(x: Value, correction: Value | None = None) -> Value:
    lowest, highest = _exp_limits(x)
    # Masked scores take the constant 0, since computing an underflow is slow on some CPUs.
    vanishes = x < lowest
    n, less_one = _reduce(vanishes.select(0, (x > highest).select(highest, x)), correction)
    return vanishes.select(0, times_power_of_two(less_one + 1, n))


def logistic(x: Value) -> Value:
    small = exp(-magnitude(x))
    return (x < 0).select(small, 1) / (small + 1)


def _moderate_expm1(x: Value) -> Value:
    n, less_one = _reduce(x)
    scale = power_of_two(n, x)
    return scale.mul_add(less_one, scale - 1)


def expm1(x: Value) -> Value:
    beyond = magnitude(x) > 40.0
    return x.eq(0).select(x, beyond.select(exp(x) - 1, _moderate_expm1(beyond.select(0, x))))


def tanh(x: Value) -> Value:
    size = magnitude(x)
    grown = _moderate_expm1((size > 20.0).select(20.0, size) * 2)
    return with_sign_of(grown / (grown + 2), x)


def erf(x: Value) -> Value:
    if format_of(x).width == 32:
        size = (magnitude(x) > 4.0).select(4.0, magnitude(x))
        exponent = size.mul_add(polynomial(size, ERFC_EXPONENT), size)
        if x.builder.floats is VectorFloats.FLUSHING:
            exponent = (size < 2.0**-100).select(size * (1 + ERFC_EXPONENT[0]), exponent)
        n, less_one = _reduce(-exponent)
        scale = power_of_two(n, x)
        return with_sign_of((-scale).mul_add(less_one, 1 - scale), x)
    series = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(19)]
    series = [term * 2 / math.sqrt(math.pi) for term in series]
    near = x.mul_add(polynomial(x * x, [series[0] - 1, *series[1:]]), x)
    size = (magnitude(x) > 6.0).select(6.0, magnitude(x))
    n, less_one = _reduce(polynomial((size - 3.5) * 0.4, _SCALED_ERFC) - size * size)
    far = 1 - (less_one + 1) * power_of_two(n, x)
    return (size >= 1.0).select(with_sign_of(far, x), near)


def _decompose(x: Value) -> tuple[Value, Value]:
    """e and m, with positive finite x = 2^e m, and m between the roots of 1/2 and 2."""
    form = format_of(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    word = subnormal.select(x * 2.0**form.width, x).bitcast(form.signed)
    e = (word - x.like(math.sqrt(0.5)).bitcast(form.signed)) >> form.fraction_bits
    m = (word - (e << form.fraction_bits)).bitcast(x.dtype)
    return subnormal.select(e - form.width, e).convert(x.dtype), m


def _log_at_the_edges(x: Value, regular: Value) -> Value:
    negative_or_zero = x.eq(0).select(x.like(-math.inf), math.nan)
    return (x > 0).select((x < math.inf).select(regular, x), negative_or_zero)


def log(x: Value) -> Value:
    # log(m) = 2 atanh(s), arranged so that the exact f carries most of the result.
    e, m = _decompose(x)
    f = m - 1
    s, half_square = f / (f + 2), f * f * 0.5
    tail = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in _terms(x, 4, 10)])
    high, low = _in_two_parts(_LN2, x)
    small = half_square - s.mul_add(half_square + tail, e * low)
    return _log_at_the_edges(x, e.mul_add(high, f - small))


def log1p(x: Value) -> Value:
    u = x + 1
    lost = ((u > 0) & (u < 2.0**60)).select((x - (u - 1)) / u, 0)
    return u.eq(1).select(x, log(u) + lost)


def _exact_sum(a: Value, b: Value) -> Pair:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(x: Value) -> Pair:
    form = format_of(x)
    high = (bits(x) & (2**form.width - 2 ** (form.fraction_bits // 2 + 1))).bitcast(x.dtype)
    return high, x - high


def _product(a: Pair, b: Pair) -> Pair:
    (a1, a2), (b1, b2), total = _halves(a[0]), _halves(b[0]), a[0] * b[0]
    lost = (((a1 * b1 - total) + a1 * b2) + a2 * b1) + a2 * b2
    return total, lost + (a[0] * b[1] + a[1] * b[0])


def _sum(a: Pair, b: Pair) -> Pair:
    total, lost = _exact_sum(a[0], b[0])
    return _exact_sum(total, lost + (a[1] + b[1]))


def _precise_log(x: Value) -> Pair:
    e, m = _decompose(x)
    f, denominator = m - 1, _exact_sum(m, x.like(1))
    rough = f / denominator[0]
    back = _product((rough, x.like(0)), denominator)
    s = rough, ((f - back[0]) - back[1]) / denominator[0]
    square = _product(s, s)
    tail = square[0] * polynomial(square[0], [2 / (2 * k + 5) for k in _terms(x, 5, 11)])
    high, low = _in_two_parts(Fraction(2, 3), x)
    cubic = _product(_product(square, s), _exact_sum(x.like(high), tail + low))
    high, low = _in_two_parts(_LN2, x)
    return _sum((e * high, e * low), _sum((s[0] * 2, s[1] * 2), cubic))


def _log_in_base(x: Value, log_of_base: Fraction) -> Value:
    """A logarithm carried in two floats, so that whole powers of the base give whole numbers."""
    high, low = _in_two_parts(1 / log_of_base, x)
    total, lost = _product(_precise_log(x), _exact_sum(x.like(high), x.like(low)))
    return _log_at_the_edges(x, total + lost)


def log2(x: Value) -> Value:
    return _log_in_base(x, _LN2)


def log10(x: Value) -> Value:
    return _log_in_base(x, _LN10)


def power(x: Value, y: Value) -> Value:
    # exp magnifies the error of y log(x) a hundredfold, so that is carried in two floats.
    size = magnitude(x)
    logarithm = _precise_log(size)
    rough = y * _log_at_the_edges(size, logarithm[0])
    moderate = magnitude(rough) < -_exp_limits(x)[0]
    result = exp(rough, moderate.select(_product((y, x.like(0)), logarithm)[1], 0))
    result = size.eq(1).select(is_nan(y).select(y, 1), result)

    whole = floor(y).eq(y)
    odd = whole & floor(y * 0.5).ne(y * 0.5)
    result = odd.select(with_sign_of(result, x), result)
    result = ((x < 0) & is_finite(x) & ~whole).select(math.nan, result)
    return (y.eq(0) | x.eq(1)).select(1, result)
