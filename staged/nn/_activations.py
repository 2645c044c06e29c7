"""Activations. Those of float16 and bfloat16 arrays are computed in float32 and rounded once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.ir.tracing import Array, bind
from staged.numpy._elementwise import erf
from staged.numpy._elementwise import logistic as sigmoid
from staged.numpy._reductions import widened
from staged.ops.calls import composite
from staged.ops.elementwise import stop_gradient


def _in_float32(function: Callable[..., Array]) -> Callable[..., Array]:
    @composite
    @functools.wraps(function)
    def rounded_once(x: Array, *args: Any, **kwargs: Any) -> Array:
        x, dtype = widened(snp.asarray(x))
        with np.errstate(all="ignore"):  # Outside a trace, the operators are NumPy's.
            return snp.astype(function(x, *args, **kwargs), dtype)

    return rounded_once


def relu(x: Array) -> Array:
    # Not `maximum`, whose derivative at 0 is a half.
    return snp.where(snp.less_equal(x, 0), 0, x)


def relu6(x: Array) -> Array:
    return snp.where(snp.greater_equal(x, 6), 6, relu(x))


def leaky_relu(x: Array, negative_slope: Array = 0.01) -> Array:
    return snp.where(snp.greater_equal(x, 0), x, snp.multiply(x, negative_slope))


def hard_tanh(x: Array) -> Array:
    return snp.where(snp.greater(x, 1), 1, snp.where(snp.less(x, -1), -1, x))


@_in_float32
def hard_sigmoid(x: Array) -> Array:
    return relu6(x + 3) / 6


@_in_float32
def hard_silu(x: Array) -> Array:
    return x * hard_sigmoid(x)


@_in_float32
def silu(x: Array) -> Array:
    return x * sigmoid(x)


@_in_float32
def gelu(x: Array, approximate: bool = True) -> Array:
    """The tanh form by default, as in JAX. PyTorch's default is `approximate=False`."""
    if not approximate:
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (scale + 0.044715 * scale * (x * x)))


@_in_float32
def elu(x: Array, alpha: Array = 1.0) -> Array:
    return snp.where(x > 0, x, snp.multiply(alpha, snp.expm1(snp.where(x > 0, 0, x))))


@_in_float32
def celu(x: Array, alpha: Array = 1.0) -> Array:
    return snp.multiply(alpha, elu(snp.divide(x, alpha)))


@_in_float32
def selu(x: Array) -> Array:
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@_in_float32
def softplus(x: Array) -> Array:
    return snp.logaddexp(x, 0)


@_in_float32
def log_sigmoid(x: Array) -> Array:
    return -softplus(-x)


@_in_float32
def soft_sign(x: Array) -> Array:
    return x / (abs(x) + 1)


@_in_float32
def mish(x: Array) -> Array:
    return x * snp.tanh(softplus(x))


@_in_float32
def glu(x: Array, axis: int = -1) -> Array:
    values, gates = snp.split(x, 2, axis)
    return values * sigmoid(gates)


def _peak(x: Array, axis: Any) -> Array:
    """Any constant could be subtracted, so no derivative flows through this one."""
    return bind(stop_gradient, snp.max(x, axis, keepdims=True, initial=None if x.size else 0))


def _log_of_total(shifted: Array, axis: Any) -> Array:
    """log(sum(exp(shifted))). The peak's 1 is kept apart, or it would swallow small terms."""
    ones = snp.astype(shifted == 0, shifted.dtype)
    rest = snp.sum(snp.exp(shifted) - ones, axis, keepdims=True)
    return snp.log1p(rest + (snp.sum(ones, axis, keepdims=True) - 1))


def _masked(x: Array, where: Array, fill: float) -> Array:
    return x if where is None else snp.where(where, x, fill)


@_in_float32
def softmax(x: Array, axis: Any = -1, where: Array = None) -> Array:
    """Elements outside `where` get the weight 0."""
    x = _masked(x, where, -math.inf)
    weights = snp.exp(x - _peak(x, axis))
    return _masked(weights / snp.sum(weights, axis, keepdims=True), where, 0)


@_in_float32
def log_softmax(x: Array, axis: Any = -1, where: Array = None) -> Array:
    x = _masked(x, where, -math.inf)
    shifted = x - _peak(x, axis)
    return _masked(shifted - _log_of_total(shifted, axis), where, -math.inf)


@_in_float32
def logsumexp(a: Array, axis: Any = None, *, keepdims: bool = False, where: Array = None) -> Array:
    a = _masked(a, where, -math.inf)
    peak = _peak(a, axis)
    peak = snp.where(snp.isfinite(peak), peak, 0)
    total = snp.add(_log_of_total(a - peak, axis), peak)
    return total if keepdims else snp.squeeze(total, axis)
