"""Activations. Those of float16 and bfloat16 arrays are computed in float32 and rounded once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.ir.sizes import least
from staged.ir.tracing import Array, bind
from staged.ops import elementwise
from staged.ops.calls import composite
from staged.ops.operands import bind_broadcast, promote, widened


def _in_float32(function: Callable[..., Array]) -> Callable[..., Array]:
    @composite
    @functools.wraps(function)
    def rounded_once(x: Array, *args: Any, **kwargs: Any) -> Array:
        x, dtype = widened(snp.asarray(x))
        with np.errstate(all="ignore"):  # Outside a trace, the operators are NumPy's.
            return snp.astype(function(x, *args, **kwargs), dtype)

    return rounded_once


def sigmoid(x: Array, /) -> Array:
    """`1 / (1 + exp(-x))` of each element, as a float from 0 to 1."""
    return bind_broadcast("sigmoid", elementwise.logistic, *promote(x, to_float=True))


def erf(x: Array, /) -> Array:
    """The error function of each element, as a float from -1 to 1."""
    return bind_broadcast("erf", elementwise.erf, *promote(x, to_float=True))


def relu(x: Array) -> Array:
    """`max(x, 0)` of each element. NaN stays NaN, and the derivative at 0 is 0."""
    # Not `maximum`, whose derivative at 0 is a half.
    return snp.where(snp.less_equal(x, 0), 0, x)


def relu6(x: Array) -> Array:
    """Each element held between 0 and 6. The derivative at both corners is 0."""
    return snp.where(snp.greater_equal(x, 6), 6, relu(x))


def leaky_relu(x: Array, negative_slope: Array = 0.01) -> Array:
    """`x` where it is at least 0, and `negative_slope * x` elsewhere. The slope may be an array."""
    return snp.where(snp.greater_equal(x, 0), x, snp.multiply(x, negative_slope))


def hard_tanh(x: Array) -> Array:
    """Each element held between -1 and 1. The derivative at both corners is 1."""
    return snp.where(snp.greater(x, 1), 1, snp.where(snp.less(x, -1), -1, x))


@_in_float32
def hard_sigmoid(x: Array) -> Array:
    """`relu6(x + 3) / 6`: a straight ramp from 0 at -3 to 1 at 3."""
    return relu6(x + 3) / 6


@_in_float32
def hard_silu(x: Array) -> Array:
    """`x * hard_sigmoid(x)`, which is also called `hard_swish`."""
    return x * hard_sigmoid(x)


@_in_float32
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`, which is also called `swish`."""
    return x * sigmoid(x)


@_in_float32
def gelu(x: Array, approximate: bool = True) -> Array:
    """`x` times the standard normal distribution's probability of a value below `x`.

    By default that is approximated with a tanh, as in JAX. `approximate=False` uses `erf`, which is
    PyTorch's default.
    """
    if not approximate:
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (scale + 0.044715 * scale * (x * x)))


@_in_float32
def elu(x: Array, alpha: Array = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return snp.where(x > 0, x, snp.multiply(alpha, snp.expm1(snp.where(x > 0, 0, x))))


@_in_float32
def celu(x: Array, alpha: Array = 1.0) -> Array:
    """`alpha * elu(x / alpha)`: for a positive `alpha`, an `elu` whose slope at 0 is always 1."""
    return snp.multiply(alpha, elu(snp.divide(x, alpha)))


@_in_float32
def selu(x: Array) -> Array:
    """`1.0507 * elu(x, 1.6733)`, to more digits: the `elu` of self-normalising networks."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@_in_float32
def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`, without overflow: a smooth `relu`."""
    return snp.logaddexp(x, 0)


@_in_float32
def log_sigmoid(x: Array) -> Array:
    """`log(sigmoid(x))`, which stays finite for very negative `x`."""
    return -softplus(-x)


@_in_float32
def soft_sign(x: Array) -> Array:
    """`x / (abs(x) + 1)`, from -1 to 1."""
    return x / (abs(x) + 1)


@_in_float32
def mish(x: Array) -> Array:
    """`x * tanh(softplus(x))`."""
    return x * snp.tanh(softplus(x))


@_in_float32
def glu(x: Array, axis: int = -1) -> Array:
    """The first half of `x` along `axis`, whose size is even, times the sigmoid of the second."""
    values, gates = snp.split(x, 2, axis)
    return values * sigmoid(gates)


def _peak(x: Array, axis: Any) -> Array:
    """The maximum, to subtract before `exp`. It cancels, so no derivative flows through it."""
    peak = snp.max(x, axis, keepdims=True, initial=None if least(x.size) > 0 else -math.inf)
    return bind(elementwise.stop_gradient, peak)


def _log_of_total(shifted: Array, axis: Any) -> Array:
    """`log(sum(exp(shifted)))`. The maximum's term, 1, is kept apart so as not to swamp others."""
    ones = snp.astype(shifted == 0, shifted.dtype)
    rest = snp.sum(snp.exp(shifted) - ones, axis, keepdims=True)
    return snp.log1p(rest + (snp.sum(ones, axis, keepdims=True) - 1))


def _masked(x: Array, where: Array, fill: float) -> Array:
    return x if where is None else snp.where(where, x, fill)


@_in_float32
def softmax(x: Array, axis: Any = -1, where: Array = None) -> Array:
    """`exp(x)`, scaled to sum to 1 along `axis`, which is one axis, several, or None for all.

    Large values do not overflow. Elements outside the mask `where` get the weight 0, even if that
    is all of them.
    """
    x = _masked(x, where, -math.inf)
    weights = snp.exp(x - _peak(x, axis))
    return _masked(weights * (1 / snp.sum(weights, axis, keepdims=True)), where, 0)


@_in_float32
def log_softmax(x: Array, axis: Any = -1, where: Array = None) -> Array:
    """`log(softmax(x, axis))`, without underflow. Elements outside the mask `where` get -inf."""
    x = _masked(x, where, -math.inf)
    shifted = x - _peak(x, axis)
    return _masked(shifted - _log_of_total(shifted, axis), where, -math.inf)


@_in_float32
def logsumexp(a: Array, axis: Any = None, *, keepdims: bool = False, where: Array = None) -> Array:
    """`log(sum(exp(a)))` along `axis`, without overflow.

    Elements outside the mask `where` are left out. JAX's `b` and `return_sign` are not supported.
    """
    a = _masked(a, where, -math.inf)
    peak = _peak(a, axis)
    peak = snp.where(snp.isfinite(peak), peak, 0)
    total = snp.add(_log_of_total(a - peak, axis), peak)
    return total if keepdims else snp.squeeze(total, axis)
