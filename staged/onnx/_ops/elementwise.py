"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.errors import UnsupportedError
from staged.frontend import Array, bind_constant, constant_value
from staged.onnx._graph import dtype_of
from staged.onnx._table import EVERY_INPUT, choice, op, static

#: Beyond this, only the powers of 0, 1 and -1 fit in 64 bits, and floats get those exactly.
_LARGEST_POWER = 63
_ROUNDING: dict[str, Callable[..., Array]] = {
    "Abs": snp.abs, "Acos": snp.acos, "Acosh": snp.acosh, "Add": snp.add, "Asin": snp.asin,
    "Asinh": snp.asinh, "Atan": snp.atan, "Atanh": snp.atanh, "Cos": snp.cos, "Cosh": snp.cosh,
    "Erf": nn.erf, "Exp": snp.exp, "Expm1": snp.expm1, "HardSwish": nn.hard_swish, "Log": snp.log,
    "Log1p": snp.log1p, "Mish": nn.mish, "Mul": snp.multiply, "Neg": snp.negative,
    "Reciprocal": snp.reciprocal, "Relu": nn.relu, "Sigmoid": nn.sigmoid, "Sin": snp.sin,
    "Sinh": snp.sinh, "Softplus": nn.softplus, "Softsign": nn.soft_sign, "Sqrt": snp.sqrt,
    "Sub": snp.subtract, "Tan": snp.tan, "Tanh": snp.tanh,
}  # fmt: skip
_EXACT: dict[str, Callable[..., Array]] = {
    "And": snp.logical_and, "BitwiseAnd": snp.bitwise_and, "BitwiseNot": snp.bitwise_not,
    "BitwiseOr": snp.bitwise_or, "BitwiseXor": snp.bitwise_xor, "Ceil": snp.ceil,
    "Equal": snp.equal, "Floor": snp.floor, "Greater": snp.greater,
    "GreaterOrEqual": snp.greater_equal, "IsNaN": snp.isnan, "Less": snp.less,
    "LessOrEqual": snp.less_equal, "Not": snp.logical_not, "Or": snp.logical_or,
    "Round": snp.rint, "Sign": snp.sign, "Xor": snp.logical_xor,
}  # fmt: skip


def _without_attributes(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *inputs: function(*inputs)


for _name, _function in (_ROUNDING | _EXACT).items():
    op(_name, widens=_name in _ROUNDING)(_without_attributes(_function))
op("Where", moves=[1, 2])(_without_attributes(snp.where))
op("Max", moves=EVERY_INPUT)(lambda *inputs: functools.reduce(snp.maximum, inputs))
op("Min", moves=EVERY_INPUT)(lambda *inputs: functools.reduce(snp.minimum, inputs))
op("Sum", widens=True)(lambda *inputs: functools.reduce(snp.add, inputs))
op("Mean", widens=True)(lambda *xs: snp.divide(functools.reduce(snp.add, xs), len(xs)))
op("Clip", moves=EVERY_INPUT)(lambda x, low=None, high=None: snp.clip(x, low, high))
op("Identity", moves=[0])(lambda x: x)

op("Celu", widens=True)(lambda x, alpha=1.0: nn.celu(x, alpha))
op("Elu", widens=True)(lambda x, alpha=1.0: nn.elu(x, alpha))
op("LeakyRelu", widens=True)(lambda x, alpha=0.01: nn.leaky_relu(x, alpha))
op("PRelu", widens=True)(lambda x, slope: nn.leaky_relu(x, slope))
op("ThresholdedRelu", moves=[0])(lambda x, alpha=1.0: snp.where(snp.greater(x, alpha), x, 0))


def _is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


@op("Selu", widens=True)
def _selu(
    x: Array, alpha: float = 1.67326319217681884, gamma: float = 1.05070102214813232
) -> Array:
    return snp.multiply(gamma, nn.elu(x, alpha))


@op("HardSigmoid", widens=True)
def hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return snp.clip(snp.add(snp.multiply(x, alpha), beta), 0, 1)


@op("Gelu", widens=True)
def _gelu(x: Array, approximate: str = "none") -> Array:
    return nn.gelu(x, choice("approximate", approximate, {"none": False, "tanh": True}))


def _was_rounded_down(a: Array, b: Array) -> Array:
    """Where the quotient of two integers is negative and not whole."""
    signs_differ = snp.not_equal(snp.less(a, 0), snp.less(b, 0))
    return snp.logical_and(signs_differ, snp.not_equal(snp.remainder(a, b), 0))


@op("Div", widens=True)
def divide(a: Array, b: Array) -> Array:
    if not _is_integer(a):
        return snp.divide(a, b)
    return snp.add(snp.floor_divide(a, b), snp.astype(_was_rounded_down(a, b), a.dtype))


@op("Mod")
def _mod(a: Array, b: Array, fmod: int = 0) -> Array:
    if not fmod:
        return snp.remainder(a, b)
    if _is_integer(a):
        return snp.subtract(snp.remainder(a, b), snp.where(_was_rounded_down(a, b), b, 0))
    return snp.copysign(snp.remainder(snp.abs(a), snp.abs(b)), a)


def _integer_to_a_float(x: Array, y: Array) -> Array:
    """Whole powers are taken in integers: float64 is too short, and may be demoted or absent."""
    known = constant_value(y)
    if known is not None and np.isin(known, range(_LARGEST_POWER + 1)).all():
        return snp.power(x, bind_constant(known.astype(x.dtype)))
    whole = snp.bitwise_and(snp.astype(y, snp.int32), _LARGEST_POWER)
    is_whole = snp.equal(snp.astype(whole, y.dtype), y)
    real = snp.power(snp.astype(x, snp.float64), snp.astype(y, snp.float64))
    return snp.where(is_whole, snp.power(x, snp.astype(whole, x.dtype)), snp.astype(real, x.dtype))


@op("Pow", widens=True)
def _pow(x: Array, y: Array) -> Array:
    if _is_integer(x) and not _is_integer(y):
        return _integer_to_a_float(x, y)
    # A constant exponent is passed as a Python number, so that a square becomes a product.
    if y.size == 1 and y.ndim <= x.ndim and (known := constant_value(y)) is not None:
        return snp.power(x, known.item() if known.dtype != object else snp.astype(y, x.dtype))
    return snp.power(x, snp.astype(y, x.dtype))


@op("BitShift")
def _shift(x: Array, y: Array, direction: str) -> Array:
    return choice("direction", direction, {"LEFT": snp.left_shift, "RIGHT": snp.right_shift})(x, y)


@op("IsInf")
def _is_inf(x: Array, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    wanted = snp.where(snp.less(x, 0), bool(detect_negative), bool(detect_positive))
    return snp.logical_and(snp.isinf(x), wanted)


# `saturate` and `round_mode` are for 8-bit floats alone.
op("Cast", casts=True)(lambda x, to, saturate=1, round_mode="up": snp.astype(x, dtype_of(to)))
op("CastLike", unread=[1], casts=True)(
    lambda x, like, saturate=1, round_mode="up": snp.astype(x, like.dtype)
)


@op("Dropout", moves=[0])
def _dropout(
    x: Array, ratio: Any = 0.5, training_mode: Array = None, seed: int = 0
) -> tuple[Array, Array]:
    is_training = training_mode is not None and np.any(static(training_mode))
    if is_training and (ratio is None or isinstance(ratio, float) or np.any(static(ratio))):
        raise UnsupportedError("Dropout in training mode draws random numbers")
    return x, snp.ones(x.shape, bool)
