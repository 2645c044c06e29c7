"""Elementwise functions that are written in terms of others.

Those of float16 and bfloat16 arrays are computed in float32, and rounded once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from staged.errors import DTypeError
from staged.ir import dtypes
from staged.ir.tracing import Array, with_weak_type
from staged.numpy._complex import from_parts, imag, iscomplexobj, real
from staged.numpy._elementwise import (
    absolute,
    add,
    atan2,
    bitwise_xor,
    cos,
    divide,
    equal,
    exp,
    expm1,
    floor,
    greater,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    rint,
    signbit,
    sin,
    sqrt,
    where,
)
from staged.ops.operands import as_integer, is_weak, operand, promote

_TAKE_COMPLEX = "exp2", "sinh", "cosh"
_LARGE = 1e9  # Beyond this, x * x + 1 rounds to x * x even in float64.


def _of_floats(function: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(function)
    def rounded_once(*arguments: Array) -> Array:
        values = promote(*arguments, to_float=True)
        dtype, weak = values[0].dtype, is_weak(values[0])
        if dtypes.is_complex(dtype) and function.__name__ not in _TAKE_COMPLEX:
            raise DTypeError(f"{function.__name__} does not take complex numbers")
        with np.errstate(all="ignore"):  # Outside a trace, the operators are NumPy's.
            result = function(*(operand(x, dtypes.accumulator(dtype)) for x in values))
        return with_weak_type(operand(result, dtype), weak)

    return rounded_once


def positive(x: Array, /) -> Array:
    """`x`, unchanged, as an array. Outside a trace, a NumPy array is not copied.

    `x.copy()` on a traced array is this function too, since that never changes.
    """
    return operand(x)


def logical_xor(x: Array, y: Array, /) -> Array:
    """Whether exactly one of `x` and `y` is nonzero, for each pair of elements."""
    return bitwise_xor(operand(x, dtypes.BOOL), operand(y, dtypes.BOOL))


def sign(x: Array, /) -> Array:
    """-1, 0 or 1 by the sign of each element, in the dtype of `x`, or int32 for booleans.

    NaN stays NaN. A complex number is divided by its modulus.
    """
    if iscomplexobj(x := operand(x)):
        return divide(x, where(equal(x, 0), 1, absolute(x)))
    below = 0 if x.dtype.kind in "ub" else -1
    # floor keeps zeros and NaN, and has no derivative.
    return where(greater(x, 0), 1, where(less(x, 0), below, floor(x)))


def trunc(x: Array, /) -> Array:
    """Rounds each element towards 0 to a whole number, in the dtype of `x`."""
    x = operand(x)
    return copysign(floor(absolute(x)), x) if dtypes.is_inexact(x.dtype) else x


def round(a: Array, decimals: int = 0) -> Array:
    """Rounds to `decimals` places, with halves to even, in the dtype of `a`.

    A negative `decimals` rounds to tens, hundreds and so on. It must be known while tracing.
    """
    a, decimals = operand(a), as_integer(decimals, "decimals")
    if iscomplexobj(a):
        return from_parts(round(real(a), decimals), round(imag(a), decimals))
    if not dtypes.is_float(a.dtype) and decimals >= 0:
        return a
    scale, wide = 10.0 ** abs(decimals), operand(a, dtypes.accumulator(a.dtype))
    there, back = (multiply, divide) if decimals > 0 else (divide, multiply)
    return operand(back(rint(there(wide, scale)), scale), a.dtype) if decimals else rint(a)


def nan_to_num(
    x: Array, copy: bool = True, nan: Array = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    """`x` with `nan`, `posinf` and `neginf` in place of NaN, inf and -inf.

    The last two default to the dtype's extreme finite values. `copy` is ignored: `x` never changes.
    """
    if iscomplexobj(x := operand(x)):
        return from_parts(
            *(nan_to_num(part(x), copy, nan, posinf, neginf) for part in (real, imag))
        )
    if not dtypes.is_float(x.dtype):
        return x
    largest = float(dtypes.float_info(x.dtype).max)
    posinf, neginf = largest if posinf is None else posinf, -largest if neginf is None else neginf
    ends = where(greater(x, 0), operand(posinf, x.dtype), neginf)
    return where(isnan(x), nan, where(isinf(x), ends, x))


def isclose(
    a: Array, b: Array, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`, for each pair of elements, taken as floats.

    An infinity is close only to itself. NaN is close to nothing, or with `equal_nan` to NaN.
    """
    a, b = promote(a, b, to_float=True)
    near = less_equal(absolute(add(a, negative(b))), add(multiply(absolute(b), rtol), atol))
    close = where(logical_or(isinf(a), isinf(b)), equal(a, b), near)
    return logical_or(close, logical_and(isnan(a), isnan(b))) if equal_nan else close


@_of_floats
def copysign(x: Array, y: Array, /) -> Array:
    """The magnitude of `x` with the sign bit of `y`, as a float."""
    return where(signbit(x) ^ signbit(y), -x, x)


@_of_floats
def deg2rad(x: Array, /) -> Array:
    """Converts angles from degrees to radians."""
    return x * (math.pi / 180)


@_of_floats
def rad2deg(x: Array, /) -> Array:
    """Converts angles from radians to degrees."""
    return x * (180 / math.pi)


@_of_floats
def exp2(x: Array, /) -> Array:
    """2 to the power of each element, as a float."""
    return power(2.0, x)


@_of_floats
def hypot(x: Array, y: Array, /) -> Array:
    """`sqrt(x**2 + y**2)`, without overflow in the squares. It is inf where either is infinite."""
    large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = small / where(large == 0, 1, large)
    return where(isinf(x) | isinf(y), math.inf, large * sqrt(1 + ratio * ratio))


@_of_floats
def logaddexp(x: Array, y: Array, /) -> Array:
    """`log(exp(x) + exp(y))`, without overflow in the exponentials."""
    large = maximum(x, y)
    infinite = isinf(large)
    gap = where(infinite, 0, minimum(x, y)) - where(infinite, 0, large)
    return large + log1p(exp(gap))


@_of_floats
def atan(x: Array, /) -> Array:
    """The inverse tangent, in radians from -pi/2 to pi/2."""
    return atan2(x, 1)


@_of_floats
def asin(x: Array, /) -> Array:
    """The inverse sine, in radians from -pi/2 to pi/2. It is NaN outside [-1, 1]."""
    return atan2(x, sqrt((1 - x) * (1 + x)))


@_of_floats
def acos(x: Array, /) -> Array:
    """The inverse cosine, in radians from 0 to pi. It is NaN outside [-1, 1]."""
    return atan2(sqrt((1 - x) * (1 + x)), x)


def _odd(function: Callable[[Array], Array], x: Array) -> Array:
    flip = signbit(x)
    result = function(where(flip, -x, x))
    return where(flip, -result, result)


def _exchanged(z: Array) -> Array:
    return from_parts(imag(z), real(z))


def _half_exp(size: Array) -> Array:
    """exp(size) / 2, which is finite a little beyond where exp is."""
    smaller = exp(size - 1)
    return smaller + smaller * (math.e / 2 - 1)


@_of_floats
def sinh(x: Array, /) -> Array:
    """The hyperbolic sine, `(exp(x) - exp(-x)) / 2`."""
    if iscomplexobj(x):
        return _exchanged(sin(_exchanged(x)))

    def of_size(size: Array) -> Array:
        grown = expm1(minimum(size, 81))
        return where(size > 80, _half_exp(size), 0.5 * (grown + grown / (grown + 1)))

    return _odd(of_size, x)


@_of_floats
def cosh(x: Array, /) -> Array:
    """The hyperbolic cosine, `(exp(x) + exp(-x)) / 2`."""
    if iscomplexobj(x):
        return cos(from_parts(-imag(x), real(x)))
    grown = exp(minimum(abs(x), 81))
    return where(abs(x) > 80, _half_exp(abs(x)), 0.5 * grown + 0.5 / grown)


@_of_floats
def asinh(x: Array, /) -> Array:
    """The inverse of `sinh`."""

    def of_size(size: Array) -> Array:
        small = minimum(size, 2 * _LARGE)
        near = log1p(small + small * small / (1 + sqrt(1 + small * small)))
        return where(size > _LARGE, log(maximum(size, 1)) + math.log(2), near)

    return _odd(of_size, x)


@_of_floats
def acosh(x: Array, /) -> Array:
    """The inverse of `cosh` that is not negative. It is NaN below 1."""
    above = minimum(x, 2 * _LARGE) - 1
    near = log1p(above + sqrt(above * (above + 2)))
    return where(x > _LARGE, log(x) + math.log(2), where(x < 1, math.nan, near))


@_of_floats
def atanh(x: Array, /) -> Array:
    """The inverse of `tanh`. It is infinite at -1 and 1, and NaN beyond them."""
    return _odd(lambda size: 0.5 * log1p(2 * size / (1 - size)), x)
