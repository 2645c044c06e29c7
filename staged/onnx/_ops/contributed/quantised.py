"""Ops on 8-bit codes. All but the products are a float op between two conversions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import staged.numpy as snp
from staged import nn
from staged.frontend import Array
from staged.onnx._codes import centred
from staged.onnx._ops.contributed.fused import embed, in_layout
from staged.onnx._ops.convolution import conv
from staged.onnx._ops.pooling import Windows, average_pool, max_pool
from staged.onnx._ops.quantization import (
    dequantize,
    dynamic_matmul,
    float_matmul,
    quantize,
    quantized_conv,
    saturated,
)
from staged.onnx._table import OPS, op, optional

op("com.microsoft.QuantizeLinear")(quantize)
op("com.microsoft.DequantizeLinear")(dequantize)


def dequantised(codes: Array, scale: Array, zero: Array) -> Array:
    return snp.multiply(snp.astype(centred(codes, zero), snp.float32), scale)


def _on_reals(function: Callable[..., Array], *inputs: Array) -> Array:
    """`inputs` are each operand's codes, scale and zero point, and then those two of the result."""
    count = (len(inputs) - 1) // 3
    scale, zero, *_ = *inputs[3 * count :], None
    found = function(*(dequantised(*inputs[3 * at : 3 * at + 3]) for at in range(count)))
    return saturated(snp.divide(found, scale), zero, inputs[0].dtype)


op("com.microsoft.QLinearAdd")(lambda *inputs: _on_reals(snp.add, *inputs))
op("com.microsoft.QLinearMul")(lambda *inputs: _on_reals(snp.multiply, *inputs))
op("com.microsoft.QLinearSigmoid")(lambda *inputs: _on_reals(nn.sigmoid, *inputs))


@op("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(*inputs: Array, alpha: float = 0.01) -> Array:
    return _on_reals(lambda x: nn.leaky_relu(x, alpha), *inputs)


@op("com.microsoft.QLinearWhere")
def _where(condition: Array, *inputs: Array) -> Array:
    return _on_reals(lambda x, y: snp.where(condition, x, y), *inputs)


@op("com.microsoft.QLinearConcat")
def _concatenate(scale: Array, zero: Array, *inputs: Array, axis: int) -> Array:
    return _on_reals(lambda *parts: snp.concatenate(parts, axis), *inputs, scale, zero)


@op("com.microsoft.QLinearReduceMean")
def _mean(*inputs: Array, axes: Any, keepdims: int = 1) -> Array:
    return _on_reals(lambda x: OPS["ReduceMean"].function(x, axes, keepdims), *inputs)


@op("com.microsoft.QLinearSoftmax", names_own=["opset"])
def _softmax(*inputs: Array, opset: int, axis: int = -1) -> Array:
    return _on_reals(lambda x: OPS["Softmax"].function(x, axis, opset=opset), *inputs)


@op("com.microsoft.QLinearGlobalAveragePool")
def _global_average(*inputs: Array, channels_last: int = 0) -> Array:
    return _on_reals(in_layout(OPS["GlobalAveragePool"].function, channels_last), *inputs)


@op("com.microsoft.QLinearAveragePool", passes_to=Windows)
def _average(
    *inputs: Array, channels_last: int = 0, count_include_pad: int = 0, **options: Any
) -> Array:
    pool = in_layout(average_pool, channels_last)
    return _on_reals(lambda x: pool(x, count_include_pad=count_include_pad, **options), *inputs)


@op("com.microsoft.NhwcMaxPool", passes_to=Windows)
def _max_pool(x: Array, **options: Any) -> Array:
    return in_layout(lambda x: max_pool(x, outputs=1, **options)[0], True)(x)


@op("com.microsoft.QLinearConv", passes_to=conv)
def _conv(*inputs: Array, channels_last: int = 0, **options: Any) -> Array:
    return in_layout(quantized_conv, channels_last)(*inputs, **options)


@op("com.microsoft.MatMulIntegerToFloat")
def _matmul(*inputs: Array) -> Array:
    product = snp.astype(float_matmul(*inputs[:6]), inputs[2].dtype)
    return snp.add(product, inputs[6]) if inputs[6:] else product


@op("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(*inputs: Array) -> Array:
    product = dynamic_matmul(*inputs[:4])
    return snp.add(product, inputs[4]) if inputs[4:] else product


@op("com.microsoft.QEmbedLayerNormalization")
def _embed(*inputs: Array, epsilon: float = 1e-12) -> tuple[Array, ...]:
    ids, segments, *codes, mask = inputs[:8]
    parts = zip(codes, inputs[8:13], inputs[13:], strict=True)
    tables = [None if its[0] is None else dequantised(*its) for its in parts]
    return embed(ids, segments, *tables, mask, epsilon=epsilon)


@op("com.microsoft.QGemm")
def _gemm(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = optional(inputs, 9)
    a, b = (snp.transpose(x) if turns else x for x, turns in ((a, transA), (b, transB)))
    total = snp.matmul(centred(a, a_zero), centred(b, b_zero))
    total = total if bias is None else snp.add(total, bias)
    found = snp.multiply(snp.astype(total, snp.float32), snp.multiply(a_scale, b_scale) * alpha)
    if scale is None:
        return found
    return saturated(snp.divide(found, scale), zero, getattr(zero, "dtype", inputs[0].dtype))
