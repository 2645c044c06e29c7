"""Primitives that combine the elements at one position.

Operands share a dtype, and a shape unless they are scalars: promotion and broadcasting are
explicit nodes. Each op's generated code is in `staged.lower.numerics`, under the same name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staged.errors import DTypeError, ShapeError
from staged.ir import dtypes, scalar
from staged.ir.dtypes import (
    ALL,
    BOOL,
    BOOLS,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    ORDERED,
    REALS,
    DType,
    Kinds,
    NDArray,
    Shape,
)
from staged.ir.primitive import Element, Kind, Operand, Primitive
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind
from staged.ops.rules import Batched, batch_size

#: (xp, t, result, *operands) -> `t` times the partial derivative for one operand.
Partial = Callable[..., Array]

#: What each op costs, for schedules, which see only its name.
COSTS: dict[str, int] = {}


def common_shape(name: str, types: Sequence[TensorType]) -> Shape:
    first, *others = [type.shape for type in types if type.shape] or [()]
    if any(shape != first for shape in others):
        raise ShapeError(f"{name} needs equal shapes, got {' and '.join(map(str, types))}")
    return first


def common_dtype(name: str, types: Sequence[TensorType], allowed: Kinds) -> DType:
    dtype = types[0].dtype
    if dtype.kind not in allowed or any(type.dtype != dtype for type in types):
        raise DTypeError(
            f"{name} does not take {' and '.join(map(str, types))}",
            f"It takes {dtypes.names(allowed)}. Convert with x.astype(dtype).",
        )
    return dtype


def elementwise_primitive(
    name: str,
    infer: Callable[..., TensorType],
    evaluate: Callable[..., Any],
    cost: int = 1,
    partials: Sequence[Partial | None] = (),
    transposes: Sequence[Partial] = (),
) -> Primitive:
    """`transposes` are the pullbacks of a function that is not holomorphic."""

    def index(element: Element, *operands: Operand, **params: Any) -> scalar.Expr:
        args = [operand.at(element.coords if operand.type.shape else ()) for operand in operands]
        return scalar.make(name, element.type.dtype, *args)

    # Scaling by a partial derivative is its own transpose, so one rule serves both directions.
    def scale(xp: Any, position: int, t: Array, *values: Array, **params: Any) -> Array:
        partial = partials[position] if partials else None
        return None if partial is None else partial(xp, t, *values)

    def pullback(xp: Any, position: int, t: Array, *values: Array) -> Array:
        return transposes[position](xp, t, *values)

    def batching(xp: Any, batched: Batched, *operands: Array, **params: Any) -> Array:
        shapes = [x.shape[flag:] for x, flag in zip(operands, batched, strict=True)]
        shape = (batch_size(batched, operands), *max(shapes, key=len))
        aligned = [
            x.reshape(x.shape + (1,) * (len(shape) - x.ndim)) if flag else x
            for x, flag in zip(operands, batched, strict=True)
        ]
        return bind(
            primitive, *(xp.broadcast_to(x, shape) if x.shape else x for x in aligned), **params
        )

    COSTS[name] = cost
    rules: dict[str, Any] = {"derivative": scale, "batching": batching}
    rules["pullback"] = pullback if transposes else scale
    primitive = Primitive(name, Kind.ELEMENTWISE, infer, evaluate, index, cost=cost, **rules)
    return primitive


def _arithmetic(
    name: str,
    function: Callable[..., Any],
    allowed: Kinds,
    *partials: Partial | None,
    cost: int = 1,
    widens: bool = True,
) -> Primitive:
    def infer(*types: TensorType) -> TensorType:
        return TensorType(common_shape(name, types), common_dtype(name, types, allowed))

    def evaluate(*arrays: NDArray) -> NDArray:
        dtype = arrays[0].dtype
        wide = [
            x.astype(dtypes.accumulator(dtype) if widens else dtype, copy=False) for x in arrays
        ]
        return np.asarray(function(*wide)).astype(dtype, copy=False)

    return elementwise_primitive(name, infer, evaluate, cost, partials)


def _transcendental(
    name: str,
    function: Callable[..., Any],
    *partials: Partial,
    cost: int = 20,
    allowed: Kinds = INEXACT,
) -> Primitive:
    # Computed in float64, so that the oracle does not carry the error of NumPy's float32 routines.
    def precisely(*arrays: NDArray) -> NDArray:
        result = function(*(x.astype(dtypes.in_64_bits(x.dtype), copy=False) for x in arrays))
        return np.asarray(result).astype(arrays[0].dtype, copy=False)

    return _arithmetic(name, precisely, allowed, *partials, cost=cost)


def _comparison(name: str, function: Callable[..., Any], allowed: Kinds) -> Primitive:
    def infer(*types: TensorType) -> TensorType:
        common_dtype(name, types, allowed)
        return TensorType(common_shape(name, types), BOOL)

    return elementwise_primitive(name, infer, function)


def _select_type(condition: TensorType, *choices: TensorType) -> TensorType:
    common_dtype("select", [condition], BOOLS)
    shape = common_shape("select", [condition, *choices])
    return TensorType(shape, common_dtype("select", choices, ALL))


def _power(base: NDArray, exponent: NDArray) -> NDArray:
    # NumPy turns a scalar exponent of 0.5 into a square root, which differs at -inf and -0.0.
    shape = np.broadcast_shapes(base.shape, exponent.shape)
    operands = (np.broadcast_to(array, shape).flatten() for array in (base, exponent))
    result: NDArray = np.power(*operands)
    return result.reshape(shape)


def _log1p(x: NDArray) -> Any:
    if not dtypes.is_complex(x.dtype):
        return np.log1p(x)
    # NumPy's complex one adds the 1 first, and so loses a small real part.
    near = np.log1p(x.real * (x.real + 2) + x.imag**2) / 2 + 1j * np.angle(x + 1)
    return np.where(abs(x) < 0.5, near, np.log1p(x))


def _logistic(x: NDArray) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _unchanged(xp: Any, t: Array, *values: Array) -> Array:
    return t


def _negated(xp: Any, t: Array, *values: Array) -> Array:
    return -t


def _share_of_extreme(xp: Any, t: Array, out: Array, own: Array, other: Array) -> Array:
    return xp.where(own == out, xp.where(other == out, t * 0.5, t), 0)


_EXTREME = (_share_of_extreme, lambda xp, t, out, x, y: _share_of_extreme(xp, t, out, y, x))
_BITS = BOOLS + INTEGERS

# fmt: off
add = _arithmetic("add", np.add, ALL, _unchanged, _unchanged)
sub = _arithmetic("sub", np.subtract, NUMBERS, _unchanged, _negated)
mul = _arithmetic(
    "mul", np.multiply, ALL, lambda xp, t, out, x, y: t * y, lambda xp, t, out, x, y: t * x
)
div = _arithmetic(
    "div", np.divide, INEXACT,
    lambda xp, t, out, x, y: t / y, lambda xp, t, out, x, y: -t * out / y, cost=4,
)
floor_div = _arithmetic("floor_div", np.floor_divide, REALS, cost=12)
mod = _arithmetic(
    "mod", np.remainder, REALS, _unchanged, lambda xp, t, out, x, y: -t * (x // y), cost=12
)
neg = _arithmetic("neg", np.negative, NUMBERS, _negated)
absolute = _arithmetic("abs", np.abs, ORDERED, lambda xp, t, out, x: xp.where(x >= 0, t, -t))
maximum = _arithmetic("max", np.maximum, ORDERED, *_EXTREME)
minimum = _arithmetic("min", np.minimum, ORDERED, *_EXTREME)
floor = _arithmetic("floor", np.floor, FLOATS, cost=4)
rint = _arithmetic("rint", np.rint, FLOATS, cost=4)
sqrt = _arithmetic("sqrt", np.sqrt, INEXACT, lambda xp, t, out, x: t * (0.5 / out), cost=8)
nextafter = _arithmetic("nextafter", np.nextafter, FLOATS, cost=10, widens=False)
stop_gradient = _arithmetic("stop_gradient", np.asarray, ALL, cost=0)

bitwise_and = _arithmetic("and", np.bitwise_and, _BITS)
bitwise_or = _arithmetic("or", np.bitwise_or, _BITS)
bitwise_xor = _arithmetic("xor", np.bitwise_xor, _BITS)
bitwise_not = _arithmetic("not", np.invert, _BITS)
shift_left = _arithmetic("shl", np.left_shift, INTEGERS)
shift_right = _arithmetic("shr", np.right_shift, INTEGERS)

exp = _transcendental("exp", np.exp, lambda xp, t, out, x: t * out)
expm1 = _transcendental("expm1", np.expm1, lambda xp, t, out, x: t * (out + 1))
log = _transcendental("log", np.log, lambda xp, t, out, x: t / x)
log2 = _transcendental("log2", np.log2, lambda xp, t, out, x: t / (x * math.log(2)), cost=100)
log10 = _transcendental("log10", np.log10, lambda xp, t, out, x: t / (x * math.log(10)), cost=100)
log1p = _transcendental("log1p", _log1p, lambda xp, t, out, x: t / (x + 1))
logistic = _transcendental(
    "logistic", _logistic, lambda xp, t, out, x: t * (out * (1 - out)), allowed=FLOATS
)
tanh = _transcendental("tanh", np.tanh, lambda xp, t, out, x: t * ((1 + out) * (1 - out)))
erf = _transcendental(
    "erf", np.frompyfunc(math.erf, 1, 1),
    lambda xp, t, out, x: t * (xp.exp(-x * x) * (2 / math.sqrt(math.pi))), cost=40, allowed=FLOATS,
)
sin = _transcendental("sin", np.sin, lambda xp, t, out, x: t * xp.cos(x), cost=80)
cos = _transcendental("cos", np.cos, lambda xp, t, out, x: -t * xp.sin(x), cost=80)
tan = _transcendental("tan", np.tan, lambda xp, t, out, x: t * (1 + out * out), cost=80)
atan2 = _transcendental(
    "atan2", np.arctan2,
    lambda xp, t, out, y, x: t * (x / (x * x + y * y)),
    lambda xp, t, out, y, x: -t * (y / (x * x + y * y)), cost=40, allowed=FLOATS,
)
power = _transcendental(
    "pow", _power,
    lambda xp, t, out, x, y: t * xp.where(y == 0, 0, y * x ** (y - 1)),
    lambda xp, t, out, x, y: t * (out * xp.log(xp.where(x == 0, 1, x))), cost=150,
)

equal = _comparison("eq", np.equal, ALL)
not_equal = _comparison("ne", np.not_equal, ALL)
less = _comparison("lt", np.less, ORDERED)
less_equal = _comparison("le", np.less_equal, ORDERED)
signbit = _comparison("signbit", np.signbit, ORDERED)

select = elementwise_primitive("select", _select_type, np.where, partials=(
    None,
    lambda xp, t, out, condition, x, y: xp.where(condition, t, 0),
    lambda xp, t, out, condition, x, y: xp.where(condition, 0, t),
))
convert = elementwise_primitive(
    "convert", lambda type, dtype: TensorType(type.shape, dtype), dtypes.cast, partials=[_unchanged]
)
# fmt: on

#: band(scores, first, stop): the scores, with a promise that lets attention skip keys. In each row,
#: a softmax gives exactly 0 to every key outside `first` to `stop`.
band = elementwise_primitive("band", lambda x, *_: x, lambda x, *_: x, 0, (_unchanged, None, None))
