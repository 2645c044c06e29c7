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
from staged.ir.dtypes import ALL, BOOL, FLOAT64, FLOATS, INTEGERS, NUMBERS, DType, NDArray, Shape
from staged.ir.graph import TensorType
from staged.ir.primitive import Element, Kind, Operand, Primitive

#: What each op costs, for schedules, which see only its name.
COSTS: dict[str, int] = {}


def _common_shape(name: str, types: Sequence[TensorType]) -> Shape:
    shapes = {type.shape for type in types if type.shape}
    if len(shapes) > 1:
        raise ShapeError(f"{name} needs equal shapes, got {' and '.join(map(str, types))}")
    return shapes.pop() if shapes else ()


def _common_dtype(name: str, types: Sequence[TensorType], allowed: tuple[DType, ...]) -> DType:
    dtype = types[0].dtype
    if dtype not in allowed or any(type.dtype != dtype for type in types):
        raise DTypeError(
            f"{name} does not take {' and '.join(map(str, types))}",
            f"It takes {dtypes.names(allowed)}. Convert with x.astype(dtype).",
        )
    return dtype


def _elementwise(
    name: str, infer: Callable[..., TensorType], evaluate: Callable[..., Any], cost: int = 1
) -> Primitive:
    def index(element: Element, *operands: Operand, **params: Any) -> scalar.Expr:
        args = [operand.at(element.coords if operand.type.shape else ()) for operand in operands]
        return scalar.make(name, element.type.dtype, *args)

    COSTS[name] = cost
    return Primitive(name, Kind.ELEMENTWISE, infer, evaluate, index, cost=cost)


def _arithmetic(
    name: str, function: Callable[..., Any], allowed: tuple[DType, ...], cost: int = 1
) -> Primitive:
    def infer(*types: TensorType) -> TensorType:
        return TensorType(_common_shape(name, types), _common_dtype(name, types, allowed))

    def evaluate(*arrays: NDArray) -> NDArray:
        dtype = arrays[0].dtype
        wide = [array.astype(dtypes.accumulator(dtype), copy=False) for array in arrays]
        return np.asarray(function(*wide)).astype(dtype, copy=False)

    return _elementwise(name, infer, evaluate, cost)


def _transcendental(name: str, function: Callable[..., Any], cost: int = 20) -> Primitive:
    # Computed in float64, so that the oracle does not carry the error of NumPy's float32 routines.
    def precisely(*arrays: NDArray) -> NDArray:
        result = function(*(array.astype(FLOAT64, copy=False) for array in arrays))
        return np.asarray(result).astype(arrays[0].dtype, copy=False)

    return _arithmetic(name, precisely, FLOATS, cost)


def _comparison(name: str, function: Callable[..., Any]) -> Primitive:
    def infer(*types: TensorType) -> TensorType:
        _common_dtype(name, types, ALL)
        return TensorType(_common_shape(name, types), BOOL)

    return _elementwise(name, infer, function)


def _select_type(condition: TensorType, *choices: TensorType) -> TensorType:
    _common_dtype("select", [condition], (BOOL,))
    shape = _common_shape("select", [condition, *choices])
    return TensorType(shape, _common_dtype("select", choices, ALL))


def _power(base: NDArray, exponent: NDArray) -> NDArray:
    # NumPy turns a scalar exponent of 0.5 into a square root, which differs at -inf and -0.0.
    shape = np.broadcast_shapes(base.shape, exponent.shape)
    operands = (np.broadcast_to(array, shape).flatten() for array in (base, exponent))
    result: NDArray = np.power(*operands)
    return result.reshape(shape)


add = _arithmetic("add", np.add, ALL)
sub = _arithmetic("sub", np.subtract, NUMBERS)
mul = _arithmetic("mul", np.multiply, ALL)
div = _arithmetic("div", np.divide, FLOATS, cost=4)
floor_div = _arithmetic("floor_div", np.floor_divide, INTEGERS, cost=12)
mod = _arithmetic("mod", np.remainder, INTEGERS, cost=12)
neg = _arithmetic("neg", np.negative, NUMBERS)
absolute = _arithmetic("abs", np.abs, ALL)
maximum = _arithmetic("max", np.maximum, ALL)
minimum = _arithmetic("min", np.minimum, ALL)
floor = _arithmetic("floor", np.floor, FLOATS, cost=4)
sqrt = _arithmetic("sqrt", np.sqrt, FLOATS, cost=8)

bitwise_and = _arithmetic("and", np.bitwise_and, (BOOL, *INTEGERS))
bitwise_or = _arithmetic("or", np.bitwise_or, (BOOL, *INTEGERS))
bitwise_xor = _arithmetic("xor", np.bitwise_xor, (BOOL, *INTEGERS))
bitwise_not = _arithmetic("not", np.invert, (BOOL, *INTEGERS))

exp = _transcendental("exp", np.exp)
expm1 = _transcendental("expm1", np.expm1)
log = _transcendental("log", np.log)
log1p = _transcendental("log1p", np.log1p)
tanh = _transcendental("tanh", np.tanh)
erf = _transcendental("erf", np.frompyfunc(math.erf, 1, 1), cost=40)
sin = _transcendental("sin", np.sin, cost=80)
cos = _transcendental("cos", np.cos, cost=80)
power = _transcendental("pow", _power, cost=150)

equal = _comparison("eq", np.equal)
not_equal = _comparison("ne", np.not_equal)
less = _comparison("lt", np.less)
less_equal = _comparison("le", np.less_equal)

select = _elementwise("select", _select_type, np.where)
convert = _elementwise("convert", lambda type, dtype: TensorType(type.shape, dtype), dtypes.cast)
