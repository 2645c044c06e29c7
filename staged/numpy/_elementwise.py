"""Arithmetic, comparisons and transcendental functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from staged.ir import dtypes
from staged.ir.primitive import Primitive
from staged.ir.tracing import Array, bind, with_weak_type
from staged.numpy._promotion import (
    broadcast,
    common_shape,
    is_number,
    is_weak,
    operand,
    promote,
)
from staged.numpy._refusal import refuse
from staged.ops import elementwise as ops


def _bind_broadcast(name: str, primitive: Primitive, *operands: Array) -> Array:
    shape = common_shape(name, operands)
    result = bind(primitive, *(broadcast(x, shape) if x.shape else x for x in operands))
    return with_weak_type(result, is_weak(operands[-1]) and result.dtype != dtypes.BOOL)


def _named(function: Callable[..., Array], name: str) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise `{name}`, with JAX's promotion and NumPy's broadcasting."
    return function


def _unary(name: str, primitive: Primitive, to_float: bool = False) -> Callable[[Array], Array]:
    def function(x: Array, /) -> Array:
        return _bind_broadcast(name, primitive, *promote(x, to_float=to_float))

    return _named(function, name)


def _binary(
    name: str, primitive: Primitive, to_float: bool = False
) -> Callable[[Array, Array], Array]:
    def function(x: Array, y: Array, /) -> Array:
        return _bind_broadcast(name, primitive, *promote(x, y, to_float=to_float))

    return _named(function, name)


add = _binary("add", ops.add)
subtract = _binary("subtract", ops.sub)
multiply = _binary("multiply", ops.mul)
divide = _binary("divide", ops.div, to_float=True)
maximum = _binary("maximum", ops.maximum)
minimum = _binary("minimum", ops.minimum)
negative = _unary("negative", ops.neg)
absolute = _unary("absolute", ops.absolute)

bitwise_and = _binary("bitwise_and", ops.bitwise_and)
bitwise_or = _binary("bitwise_or", ops.bitwise_or)
bitwise_xor = _binary("bitwise_xor", ops.bitwise_xor)
invert = _unary("invert", ops.bitwise_not)
left_shift = _binary("left_shift", ops.shift_left)
right_shift = _binary("right_shift", ops.shift_right)

equal = _binary("equal", ops.equal)
not_equal = _binary("not_equal", ops.not_equal)
less = _binary("less", ops.less)
less_equal = _binary("less_equal", ops.less_equal)

sqrt = _unary("sqrt", ops.sqrt, to_float=True)
exp = _unary("exp", ops.exp, to_float=True)
expm1 = _unary("expm1", ops.expm1, to_float=True)
log = _unary("log", ops.log, to_float=True)
log1p = _unary("log1p", ops.log1p, to_float=True)
tanh = _unary("tanh", ops.tanh, to_float=True)
sin = _unary("sin", ops.sin, to_float=True)
cos = _unary("cos", ops.cos, to_float=True)
tan = _unary("tan", ops.tan, to_float=True)
log2 = _unary("log2", ops.log2, to_float=True)
log10 = _unary("log10", ops.log10, to_float=True)
rint = _unary("rint", ops.rint, to_float=True)
signbit = _unary("signbit", ops.signbit, to_float=True)
atan2 = _binary("atan2", ops.atan2, to_float=True)
nextafter = _binary("nextafter", ops.nextafter, to_float=True)
erf = _unary("erf", ops.erf, to_float=True)
logistic = _unary("sigmoid", ops.logistic, to_float=True)


def _as_numbers(*values: Array) -> list[Array]:
    """In their common dtype, which is int32 in place of bool."""
    return [operand(x, dtypes.INT32) if x.dtype == dtypes.BOOL else x for x in promote(*values)]


def floor_divide(x: Array, y: Array, /) -> Array:
    return _bind_broadcast("floor_divide", ops.floor_div, *_as_numbers(x, y))


def remainder(x: Array, y: Array, /) -> Array:
    return _bind_broadcast("remainder", ops.mod, *_as_numbers(x, y))


def greater(x: Array, y: Array, /) -> Array:
    return less(y, x)


def greater_equal(x: Array, y: Array, /) -> Array:
    return less_equal(y, x)


def logical_and(x: Array, y: Array, /) -> Array:
    return bitwise_and(operand(x, dtypes.BOOL), operand(y, dtypes.BOOL))


def logical_or(x: Array, y: Array, /) -> Array:
    return bitwise_or(operand(x, dtypes.BOOL), operand(y, dtypes.BOOL))


def logical_not(x: Array, /) -> Array:
    return invert(operand(x, dtypes.BOOL))


def isnan(x: Array, /) -> Array:
    return not_equal(x, x)


def isinf(x: Array, /) -> Array:
    return equal(absolute(x), math.inf)


def isfinite(x: Array, /) -> Array:
    return less(absolute(x), math.inf)


def floor(x: Array, /) -> Array:
    x = operand(x)
    return _bind_broadcast("floor", ops.floor, x) if dtypes.is_float(x.dtype) else x


def ceil(x: Array, /) -> Array:
    x = operand(x)
    return negative(floor(negative(x))) if dtypes.is_float(x.dtype) else x


def square(x: Array, /) -> Array:
    (x,) = _as_numbers(x)
    return multiply(x, x)


def reciprocal(x: Array, /) -> Array:
    return divide(1, x)


def where(condition: Array, x: Array = None, y: Array = None, /) -> Array:
    """`x` where `condition` holds, and `y` elsewhere."""
    if x is None or y is None:
        refuse("staged.numpy", "nonzero (where with one argument)", ())
    return _bind_broadcast("where", ops.select, operand(condition, dtypes.BOOL), *promote(x, y))


def clip(x: Array, /, min: Array = None, max: Array = None) -> Array:
    x = operand(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def power(x: Array, y: Array, /) -> Array:
    """`x ** y`. An integer to a negative power is 0, unless it is 1 or -1."""
    base, exponent = _as_numbers(x, y)
    if dtypes.is_float(base.dtype):
        # Each multiplication rounds, so only short chains stay within 4 ulp.
        if is_number(y) and y in range(-2, 5) and not dtypes.is_narrow(base.dtype):
            return _repeated_product(reciprocal(base) if y < 0 else base, abs(int(y)))
        return _bind_broadcast("power", ops.power, base, exponent)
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
