"""Arithmetic, comparisons and transcendental functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from staged.errors import UnsupportedError
from staged.ir import dtypes
from staged.ir.primitive import Primitive
from staged.ir.tracing import Array, bind
from staged.ops import complex_parts
from staged.ops import elementwise as ops
from staged.ops.operands import bind_broadcast, broadcast, is_number, operand, promote

_Function = Callable[..., Array]
_BROADCASTS = "The operands broadcast against each other, and promote by JAX's rules."
_TO_FLOAT = "Where no operand is a float, it works in float32, or for 64-bit integers in float64."


def _named(function: _Function, name: str, summary: str, *notes: str) -> _Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = "\n".join([summary, "", *filter(None, notes)]).strip()
    return function


def _unary(name: str, primitive: Primitive, summary: str, to_float: bool = False) -> _Function:
    def function(x: Array, /) -> Array:
        return bind_broadcast(name, primitive, *promote(x, to_float=to_float))

    return _named(function, name, summary, _TO_FLOAT * to_float)


def _binary(name: str, primitive: Primitive, summary: str, to_float: bool = False) -> _Function:
    def function(x: Array, y: Array, /) -> Array:
        return bind_broadcast(name, primitive, *promote(x, y, to_float=to_float))

    return _named(function, name, summary, _BROADCASTS, _TO_FLOAT * to_float)


_float_unary = functools.partial(_unary, to_float=True)
_float_binary = functools.partial(_binary, to_float=True)

add = _binary("add", ops.add, "`x + y`. Integers wrap around, and booleans give `x | y`.")
subtract = _binary("subtract", ops.sub, "`x - y`. Integers wrap around. Two booleans are refused.")
multiply = _binary("multiply", ops.mul, "`x * y`. Integers wrap around, and booleans give `x & y`.")
divide = _float_binary("divide", ops.div, "`x / y`, which is always a float.")
maximum = _binary("maximum", ops.maximum, "The larger of `x` and `y`, or NaN where either is NaN.")
minimum = _binary("minimum", ops.minimum, "The smaller of `x` and `y`, or NaN where either is NaN.")
negative = _unary("negative", ops.neg, "`-x`. Unsigned integers wrap around. Booleans are refused.")

bitwise_and = _binary("bitwise_and", ops.bitwise_and, "`x & y`, for integers and booleans.")
bitwise_or = _binary("bitwise_or", ops.bitwise_or, "`x | y`, for integers and booleans.")
bitwise_xor = _binary("bitwise_xor", ops.bitwise_xor, "`x ^ y`, for integers and booleans.")
invert = _unary("invert", ops.bitwise_not, "`~x`: flips an integer's bits, or negates a boolean.")
left_shift = _binary("left_shift", ops.shift_left, "`x << y` for integers. High bits are lost.")
right_shift = _binary("right_shift", ops.shift_right, "`x >> y` for integers, keeping the sign.")

equal = _binary("equal", ops.equal, "`x == y`, as booleans. NaN equals nothing, not even NaN.")
not_equal = _binary("not_equal", ops.not_equal, "`x != y`, as booleans. True where either is NaN.")
less = _binary("less", ops.less, "`x < y`, as booleans. False where either is NaN.")
less_equal = _binary("less_equal", ops.less_equal, "`x <= y`, as booleans. False for any NaN.")

sqrt = _float_unary("sqrt", ops.sqrt, "The square root of each element, which is NaN below 0.")
exp = _float_unary("exp", ops.exp, "e to the power of each element.")
expm1 = _float_unary("expm1", ops.expm1, "`exp(x) - 1`, without losing accuracy near 0.")
log = _float_unary("log", ops.log, "The natural logarithm: -inf at 0, and NaN below.")
log1p = _float_unary("log1p", ops.log1p, "`log(1 + x)`, without losing accuracy near 0.")
tanh = _float_unary("tanh", ops.tanh, "The hyperbolic tangent of each element, from -1 to 1.")
sin = _float_unary("sin", ops.sin, "The sine of angles in radians.")
cos = _float_unary("cos", ops.cos, "The cosine of angles in radians.")
tan = _float_unary("tan", ops.tan, "The tangent of angles in radians.")
log2 = _float_unary("log2", ops.log2, "The logarithm to base 2: -inf at 0, and NaN below.")
log10 = _float_unary("log10", ops.log10, "The logarithm to base 10: -inf at 0, and NaN below.")
rint = _float_unary("rint", ops.rint, "The nearest whole number, as a float. Halves go to even.")
signbit = _float_unary("signbit", ops.signbit, "Whether the sign bit is set, as it is for -0.0.")
atan2 = _float_binary("atan2", ops.atan2, "The arctangent of `x / y`, by quadrant: -pi to pi.")
nextafter = _float_binary("nextafter", ops.nextafter, "The float next to `x`, on the side of `y`.")


def _as_numbers(*values: Array) -> list[Array]:
    """In their common dtype, which is int32 in place of bool."""
    return [operand(x, dtypes.INT32) if x.dtype == dtypes.BOOL else x for x in promote(*values)]


def absolute(x: Array, /) -> Array:
    """`abs(x)`, in the dtype of `x` or of its parts. Its slope at 0 is 1, or 0 if complex."""
    x = operand(x)
    if dtypes.is_complex(x.dtype):
        return bind_broadcast("absolute", complex_parts.modulus, x)
    return bind_broadcast("absolute", ops.absolute, x)


def _parts(x: Array) -> list[Array]:
    if not dtypes.is_complex((x := operand(x)).dtype):
        return [x]
    return [bind(part, x) for part in (complex_parts.real, complex_parts.imag)]


def floor_divide(x: Array, y: Array, /) -> Array:
    """`x // y`, rounded towards -inf. An integer divided by 0 is 0, and booleans give int32."""
    return bind_broadcast("floor_divide", ops.floor_div, *_as_numbers(x, y))


def remainder(x: Array, y: Array, /) -> Array:
    """`x % y`, with the sign of `y`. An integer modulo 0 is 0, and booleans give int32."""
    return bind_broadcast("remainder", ops.mod, *_as_numbers(x, y))


def greater(x: Array, y: Array, /) -> Array:
    """`x > y`, as booleans. False where either is NaN."""
    return less(y, x)


def greater_equal(x: Array, y: Array, /) -> Array:
    """`x >= y`, as booleans. False where either is NaN."""
    return less_equal(y, x)


def logical_and(x: Array, y: Array, /) -> Array:
    """Whether both `x` and `y` are nonzero, for each pair of elements."""
    return bitwise_and(operand(x, dtypes.BOOL), operand(y, dtypes.BOOL))


def logical_or(x: Array, y: Array, /) -> Array:
    """Whether `x` or `y` is nonzero, for each pair of elements."""
    return bitwise_or(operand(x, dtypes.BOOL), operand(y, dtypes.BOOL))


def logical_not(x: Array, /) -> Array:
    """Whether each element is zero."""
    return invert(operand(x, dtypes.BOOL))


def isnan(x: Array, /) -> Array:
    """Whether each element is NaN."""
    return not_equal(x, x)


def isinf(x: Array, /) -> Array:
    """Whether each element is inf or -inf."""
    return functools.reduce(bitwise_or, (equal(absolute(part), math.inf) for part in _parts(x)))


def isfinite(x: Array, /) -> Array:
    """Whether each element is neither infinite nor NaN."""
    return functools.reduce(bitwise_and, (less(absolute(part), math.inf) for part in _parts(x)))


def floor(x: Array, /) -> Array:
    """Rounds each element down to a whole number, in the dtype of `x`."""
    x = operand(x)
    return bind_broadcast("floor", ops.floor, x) if dtypes.is_inexact(x.dtype) else x


def ceil(x: Array, /) -> Array:
    """Rounds each element up to a whole number, in the dtype of `x`."""
    x = operand(x)
    return negative(floor(negative(x))) if dtypes.is_inexact(x.dtype) else x


def square(x: Array, /) -> Array:
    """`x * x`. Booleans give int32."""
    (x,) = _as_numbers(x)
    return multiply(x, x)


def reciprocal(x: Array, /) -> Array:
    """`1 / x`. Unlike in NumPy, integers give floats."""
    return divide(1, x)


def where(condition: Array, x: Array = None, y: Array = None, /) -> Array:
    """`x` where `condition` is nonzero, and `y` elsewhere. All three broadcast.

    NumPy's form with one argument is refused, since its result's shape depends on the data.
    """
    if x is None or y is None:
        raise UnsupportedError(
            "where with one argument is not supported, as its result's shape depends on the data",
            "Write snp.nonzero(condition, size=...).",
        )
    return bind_broadcast("where", ops.select, operand(condition, dtypes.BOOL), *promote(x, y))


def clip(x: Array, /, min: Array = None, max: Array = None) -> Array:
    """`x` held between `min` and `max`, which broadcast against it and may each be None.

    Where `min` is above `max`, the result is `max`.
    """
    x = operand(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def power(x: Array, y: Array, /) -> Array:
    """`x ** y`. An integer to a negative power is 0, unless it is 1 or -1. Booleans give int32."""
    base, exponent = _as_numbers(x, y)
    if dtypes.is_inexact(base.dtype):
        # Each multiplication rounds, so only short chains stay within 4 ulp. A complex
        # logarithm would lose more.
        short = range(-100, 101) if dtypes.is_complex(base.dtype) else range(-2, 5)
        if isinstance(y, int | float) and y in short and not dtypes.is_narrow(base.dtype):
            return _repeated_product(reciprocal(base) if y < 0 else base, abs(int(y)))
        return bind_broadcast("power", ops.power, base, exponent)
    if is_number(y) and y >= 0:
        return _repeated_product(base, y)
    result, factor = operand(1, base.dtype), base
    for bit in range(8 * base.dtype.itemsize):
        result = where(bitwise_and(right_shift(exponent, bit), 1), multiply(result, factor), result)
        factor = square(factor)
    return where(logical_and(less(exponent, 0), not_equal(absolute(base), 1)), 0, result)


def _repeated_product(base: Array, count: Any) -> Array:
    if count == 0:
        return broadcast(operand(1, base.dtype), base.shape)
    if count == 1:
        return base
    even = square(_repeated_product(base, count // 2))
    return multiply(even, base) if count % 2 else even
