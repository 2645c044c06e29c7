"""Runs of standard ops that the optimiser has made into one node. Fusion here redoes that work."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import staged.numpy as snp
from staged import nn
from staged.frontend import Array
from staged.onnx._ops.convolution import conv
from staged.onnx._ops.norms import layer_norm
from staged.onnx._ops.products import gemm
from staged.onnx._table import OPS, choice, op, optional

_ACTIVATIONS = (
    "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus",
    "Softsign", "Tanh", "ThresholdedRelu",
)  # fmt: skip


def in_layout(function: Callable[..., Array], channels_last: int) -> Callable[..., Array]:
    """A function whose first input and result have their channels second, for either layout."""

    def moved(x: Array, *others: Any, **options: Any) -> Array:
        return snp.moveaxis(function(snp.moveaxis(x, -1, 1), *others, **options), 1, -1)

    return moved if channels_last else function


def _plus(x: Array, *others: Array) -> Array:
    for other in others:
        x = x if other is None else snp.add(x, other)
    return x


def _activated(x: Array, name: str, *values: float, **named: float) -> Array:
    if not name:
        return x
    return choice("activation", name, {n: OPS[n] for n in _ACTIVATIONS}).function(
        x, *values, **named
    )


@op("com.microsoft.FusedConv", multiplies=True, passes_to=conv)
def _conv(
    x: Array, filters: Array, bias: Array = None, residual: Array = None, *,
    activation: str = "", activation_params: Any = (), **options: Any,
) -> Array:  # fmt: skip
    y = _plus(conv(x, filters, bias, **options), residual)
    return _activated(y, activation, *activation_params)


@op("com.microsoft.NhwcConv", multiplies=True, passes_to=conv)
def _conv_channels_last(x: Array, filters: Array, bias: Array = None, **options: Any) -> Array:
    return in_layout(conv, True)(x, snp.moveaxis(filters, -1, 1), bias, **options)


@op("com.microsoft.FusedGemm", multiplies=True, passes_to=gemm)
def _gemm(
    *inputs: Array, activation: str = "", activation_alpha: float | None = None,
    activation_beta: float | None = None, activation_gamma: float | None = None, **options: Any,
) -> Array:  # fmt: skip
    named = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: value for name, value in named.items() if value is not None}
    return _activated(gemm(*inputs, **options), activation, **given)


@op("com.microsoft.TransposeMatMul", multiplies=True)
@op("com.microsoft.FusedMatMul", multiplies=True)
def _matmul(
    a: Array, b: Array, *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
    transBatchA: int = 0, transBatchB: int = 0,
) -> Array:  # fmt: skip
    def turned(x: Array, batch: int, matrix: int) -> Array:
        x = snp.moveaxis(x, 0, -2) if batch else x
        return snp.matrix_transpose(x) if matrix and x.ndim > 1 else x

    product = snp.matmul(turned(a, transBatchA, transA), turned(b, transBatchB, transB))
    return product if alpha == 1 else snp.multiply(product, alpha)


op("com.microsoft.Gelu", widens=True)(lambda x: nn.gelu(x, False))
op("com.microsoft.BiasGelu", widens=True)(lambda x, bias: nn.gelu(_plus(x, bias), False))
op("com.microsoft.FastGelu", widens=True)(lambda x, bias=None: nn.gelu(_plus(x, bias), True))
op("com.microsoft.QuickGelu", widens=True)(lambda x, alpha=1.702: x * nn.sigmoid(x * alpha))
op("com.microsoft.BiasAdd", widens=True)(lambda *inputs: _plus(*inputs))


@op("com.microsoft.GemmFastGelu", multiplies=True)
def _matmul_gelu(x: Array, weights: Array, bias: Array = None) -> Array:
    return nn.gelu(_plus(snp.matmul(x, weights), bias), True)


@op("com.microsoft.BiasSplitGelu", widens=True)
def _gated_gelu(x: Array, bias: Array) -> Array:
    values, gates = snp.split(_plus(x, bias), 2, -1)
    return values * nn.gelu(gates, False)


@op("com.microsoft.BiasSoftmax", widens=True)
def _softmax(x: Array, bias: Array, *, is_inner_broadcast: int, axis: int = 1) -> Array:
    width = math.prod(x.shape[axis:])
    shape = (
        (bias.size // width, -1, width) if is_inner_broadcast else (-1, bias.size // width, width)
    )
    bias = snp.reshape(bias, (-1, 1, width) if is_inner_broadcast else (-1, width))
    return snp.reshape(nn.softmax(snp.reshape(x, shape) + bias), x.shape)


@op("SimplifiedLayerNormalization", widens=True, statistics=[1])
def _rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    axes = tuple(range(x.ndim)[axis:])
    inverse = snp.reciprocal(snp.sqrt(snp.mean(x * x, axes, keepdims=True) + epsilon))
    return nn.rms_norm(x, scale, axis=axes, epsilon=epsilon), inverse


@op("com.microsoft.SkipLayerNormalization", widens=True, statistics=[1, 2])
def _skip_layer_norm(
    x: Array, skip: Array, scale: Array, shift: Array = None, bias: Array = None, *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:  # fmt: skip
    total = _plus(x, bias, skip)
    return *layer_norm(total, scale, shift, epsilon=epsilon, outputs=3), total


@op("com.microsoft.SkipSimplifiedLayerNormalization", widens=True, statistics=[1, 2])
def _skip_rms_norm(
    x: Array, skip: Array, scale: Array, bias: Array = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    y, inverse = _rms_norm(total := _plus(x, bias, skip), scale, epsilon=epsilon)
    return y, snp.zeros_like(inverse), inverse, total


@op("com.microsoft.GroupNorm", widens=True)
@op("com.microsoft.SkipGroupNorm", widens=True)
def _group_norm(
    x: Array, scale: Array, shift: Array, skip: Array = None, bias: Array = None, *,
    groups: int, activation: int, channels_last: int = 1, epsilon: float = 1e-5,
) -> tuple[Array, Array]:  # fmt: skip
    x, skip = (
        v if v is None or v.ndim == 2 or channels_last else snp.moveaxis(v, 1, -1)
        for v in (x, skip)
    )
    total = _plus(x, skip[:, None, None] if skip is not None and skip.ndim == 2 else skip, bias)
    y = nn.group_norm(total, groups, scale, shift, axis=-1, epsilon=epsilon)
    found = nn.silu(y) if activation else y, total
    return found if channels_last else (snp.moveaxis(found[0], -1, 1), snp.moveaxis(total, -1, 1))


@op("com.microsoft.EmbedLayerNormalization")
def embed(*inputs: Array, epsilon: float = 1e-12, mask_index_type: int = 0) -> tuple[Array, ...]:
    ids, segments, words, places, kinds, scale, shift, mask, positions = optional(inputs, 9)
    rows = [
        snp.take(words, ids, 0),
        places[: ids.shape[1]] if positions is None else snp.take(places, positions, 0),
        *([] if segments is None else [snp.take(kinds, segments, 0)]),
    ]
    total = _plus(*(snp.astype(x, snp.result_type(x, snp.float32)) for x in rows))
    y = nn.layer_norm(total, scale, shift, epsilon=epsilon)
    lengths = snp.count_nonzero(snp.zeros_like(ids) if mask is None else mask, 1)
    return snp.astype(y, words.dtype), lengths, snp.astype(total, words.dtype)
