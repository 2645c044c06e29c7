"""Activations. Those of float16 and bfloat16 arrays are computed in float32 and rounded once."""

from __future__ import annotations

import math
from typing import Any

import staged.numpy as snp
from staged.ir.tracing import Array, bind
from staged.numpy._reductions import widened
from staged.ops.calls import composite
from staged.ops.elementwise import erf


def relu(x: Array) -> Array:
    return snp.maximum(x, 0)


def _over_one_plus_exp(numerator: Array, exponent: Array) -> Array:
    return snp.divide(numerator, 1 + snp.exp(exponent))


@composite
def sigmoid(x: Array) -> Array:
    x, dtype = widened(snp.asarray(x))
    return snp.astype(_over_one_plus_exp(1, -x), dtype)


@composite
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    x, dtype = widened(snp.asarray(x))
    return snp.astype(_over_one_plus_exp(x, -x), dtype)


@composite
def gelu(x: Array, approximate: bool = True) -> Array:
    """The tanh form by default, as in JAX. PyTorch's default is `approximate=False`."""
    x, dtype = widened(snp.asarray(x))
    if not approximate:
        return snp.astype(0.5 * x * (1 + bind(erf, snp.multiply(x, math.sqrt(0.5)))), dtype)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
    scale = -2 * math.sqrt(2 / math.pi)
    return snp.astype(_over_one_plus_exp(x, x * (scale + 0.044715 * scale * (x * x))), dtype)


def _below_peak(x: Array, axis: Any) -> Array:
    return x - snp.max(x, axis, keepdims=True) if x.size else x


@composite
def softmax(x: Array, axis: Any = -1) -> Array:
    x, dtype = widened(snp.asarray(x))
    weights = snp.exp(_below_peak(x, axis))
    return snp.astype(weights / snp.sum(weights, axis, keepdims=True), dtype)


@composite
def log_softmax(x: Array, axis: Any = -1) -> Array:
    x, dtype = widened(snp.asarray(x))
    shifted = _below_peak(x, axis)
    return snp.astype(shifted - snp.log(snp.sum(snp.exp(shifted), axis, keepdims=True)), dtype)
