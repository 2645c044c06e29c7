"""Integer quantisation. Lowering runs products of `centred` codes on their bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

import staged.numpy as snp
from staged.frontend import Array
from staged.onnx._codes import Dequantised, centred, rescaled, simplest
from staged.onnx._graph import dtype_of
from staged.onnx._ops.convolution import conv, per_channel
from staged.onnx._ops.shapes import along
from staged.onnx._table import op


def _spread(values: Array, x: Array, axis: int, block_size: int) -> Array:
    if block_size:
        return snp.repeat(values, block_size, axis)[along(x, axis, slice(x.shape[axis]))]
    return per_channel(values, x.ndim, axis)


def saturated(real: Array, zero: Array, dtype: Any) -> Array:
    """`real` rounded, moved by the zero point, and held within `dtype`."""
    steps, zero = snp.rint(snp.astype(real, snp.float32)), simplest(zero)
    return snp.astype(
        steps if zero is None else snp.add(steps, snp.astype(zero, snp.float32)), dtype
    )


@op("QuantizeLinear")
def quantize(
    x: Array,
    scale: Array,
    zero: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = dtype_of(output_dtype) if output_dtype else np.uint8 if zero is None else zero.dtype
    exact = dtype_of(precision) if precision else scale.dtype
    scale = snp.astype(_spread(scale, x, axis, block_size), exact)
    zero = None if zero is None else _spread(zero, x, axis, block_size)
    return saturated(snp.divide(snp.astype(x, exact), scale), zero, dtype)


@op("DequantizeLinear")
def dequantize(
    x: Array,
    scale: Array,
    zero: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    file_bits: int = 8,
) -> Dequantised:
    steps = centred(x, None if zero is None else _spread(zero, x, axis, block_size))
    real = snp.multiply(snp.astype(steps, snp.float32), _spread(scale, x, axis, block_size))
    real = snp.astype(real, dtype_of(output_dtype) if output_dtype else scale.dtype)
    return Dequantised(real, x, scale, zero, axis % max(x.ndim, 1), block_size, file_bits)


def _by_row(values: Array) -> Array:
    is_vector = values is not None and values.ndim == 1 and values.size != 1
    return values[:, None] if is_vector else values


@op("MatMulInteger")
def _matmul(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    return snp.matmul(centred(a, _by_row(a_zero)), centred(b, b_zero))


def float_matmul(
    a: Array, b: Array, a_scale: Array, b_scale: Array, a_zero: Array = None, b_zero: Array = None
) -> Array:
    """The exact product of two tensors of codes, in float32."""
    return rescaled(_matmul(a, b, a_zero, b_zero), a_scale, b_scale)


def dynamic_matmul(a: Array, b: Array, b_scale: Array, b_zero: Array = None) -> Array:
    """With `a` quantised as by `DynamicQuantizeLinear`."""
    low, high = snp.min(a, initial=0), snp.max(a, initial=0)
    scale = snp.where(snp.equal(low, high), 1, snp.divide(snp.subtract(high, low), 255))
    zero = saturated(snp.divide(snp.negative(low), scale), None, snp.uint8)
    codes = saturated(snp.divide(a, scale), zero, snp.uint8)
    return float_matmul(codes, b, scale, b_scale, zero, b_zero)


def _requantized(total: Array, first: Array, second: Array, scale: Array, zero: Array) -> Array:
    first, second, scale = (snp.astype(x, snp.float32) for x in (first, second, scale))
    factor = snp.divide(snp.multiply(first, second), scale)
    return saturated(snp.multiply(snp.astype(total, snp.float32), factor), zero, zero.dtype)


@op("QLinearMatMul")
def _quantized_matmul(*inputs: Array) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    return _requantized(_matmul(a, b, a_zero, b_zero), _by_row(a_scale), b_scale, scale, zero)


@op("ConvInteger", passes_to=conv)
def _conv(x: Array, w: Array, x_zero: Array = None, w_zero: Array = None, **options: Any) -> Array:
    w_zero = None if w_zero is None else per_channel(w_zero, w.ndim, 0)
    return conv(centred(x, x_zero), centred(w, w_zero), **options)


@op("QLinearConv", passes_to=conv)
def quantized_conv(*inputs: Array, **options: Any) -> Array:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = _conv(x, w, x_zero, w_zero, **options)
    total = snp.add(total, per_channel(bias[0], x.ndim)) if bias else total
    return _requantized(total, x_scale, per_channel(w_scale, x.ndim), scale, zero)
