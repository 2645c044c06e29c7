"""Normalisation."""

from __future__ import annotations

import functools

import staged.numpy as snp
from staged import nn
from staged.errors import UnsupportedError
from staged.frontend import Array, varies
from staged.onnx._table import choice, op


def _from(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(range(x.ndim)[axis], x.ndim))


@op("LayerNormalization", widens=True, statistics=[1, 2])
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> tuple[Array, ...]:
    axes = _from(x, axis)
    y = nn.layer_norm(x, scale, bias, axis=axes, epsilon=epsilon)
    if outputs == 1:
        return (y,)
    dtype = choice("stash_type", stash_type, {1: snp.float32, 16: snp.bfloat16})
    deviation = snp.sqrt(snp.add(snp.var(x, axes, keepdims=True), epsilon))
    statistics = snp.mean(x, axes, keepdims=True), snp.reciprocal(deviation)
    return y, *(snp.astype(value, dtype) for value in statistics)


@op("InstanceNormalization", widens=True)
def _instance_norm(x: Array, scale: Array, bias: Array, epsilon: float = 1e-5) -> Array:
    return nn.group_norm(
        x, scale.shape[0] if varies(x.shape[1]) else x.shape[1], scale, bias, epsilon=epsilon
    )


@op("BatchNormalization", widens=True)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> tuple[Array, ...]:
    if not training_mode:
        if outputs > 1:
            raise UnsupportedError("BatchNormalization has its training form only from opset 14")
        return (
            nn.batch_norm(x, mean, variance, scale, bias, axis=min(x.ndim - 1, 1), epsilon=epsilon),
        )
    wide, axes = snp.astype(x, snp.result_type(x, snp.float32)), (0, *range(2, x.ndim))
    found = snp.mean(wide, axes), snp.var(wide, axes)
    running = (
        snp.astype(snp.add(snp.multiply(old, momentum), snp.multiply(new, 1 - momentum)), old.dtype)
        for old, new in zip((mean, variance), found, strict=True)
    )
    return nn.batch_norm(x, *found, scale, bias, epsilon=epsilon), *running


@op("LpNormalization", widens=True)
def _lp_norm(x: Array, axis: int = -1, p: int = 2) -> Array:
    norm = snp.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return snp.divide(x, snp.where(snp.equal(norm, 0), 1, norm))


@op("LRN", widens=True)
def _local_response(
    x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = snp.pad(snp.square(x), widths)
    total = functools.reduce(snp.add, (squares[:, at : at + x.shape[1]] for at in range(size)))
    return snp.divide(x, snp.power(snp.add(snp.multiply(total, alpha / size), bias), beta))
