"""Pools."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.errors import UnsupportedError
from staged.frontend import Array, bind_constant
from staged.onnx._ops.convolution import padding, spans
from staged.onnx._ops.indexing import flat_positions
from staged.onnx._ops.reductions import extremes
from staged.onnx._table import op


class _Windows:
    def __init__(
        self,
        x: Array,
        window: Any,
        strides: Any,
        dilations: Any,
        pads: Any,
        auto_pad: str,
        ceil: int,
    ) -> None:
        self.space, self.window, reach = x.shape[2:], window, spans(window, dilations)
        self.strides, gaps = strides or [1] * len(window), dilations or [1] * len(window)
        self.is_dilated = any(gap > 1 for gap in gaps)
        #: The padding that was asked for, and that with what `ceil` adds.
        self.asked = padding(self.space, reach, self.strides, pads, auto_pad)
        self.widths: list[tuple[int, int]] = []
        #: For each axis, the padded position of each window's taps.
        self.taps = []
        for at, (before, after) in enumerate(self.asked):
            size, step = self.space[at], self.strides[at]
            room = size + before + after - reach[at]
            count = room // step + 1
            # A window that would start in the padding at the end is left out.
            if ceil and auto_pad == "NOTSET" and room % step and count * step < size + before:
                count += 1
            self.widths.append((before, after + max((count - 1) * step - room, 0)))
            self.taps.append(np.arange(count)[:, None] * step + np.arange(window[at]) * gaps[at])

    def options(self) -> dict[str, Any]:
        return {"stride": self.strides, "padding": self.widths}

    def gathered(self, x: Array, fill: Any) -> Array:
        """[N, C, *windows, taps]"""
        x = snp.pad(x, [(0, 0), (0, 0), *self.widths], constant_values=fill)
        for at, taps in enumerate(self.taps):
            x = snp.moveaxis(snp.take(x, bind_constant(taps.astype(np.int32)), 2 + at), 3 + at, -1)
        return snp.reshape(x, (*x.shape[: 2 + len(self.taps)], math.prod(self.window)))

    def mean(self, x: Array) -> Array:
        """With padding counted as zeros."""
        if self.is_dilated:
            return snp.mean(self.gathered(x, 0), -1)
        return nn.avg_pool(x, self.window, **self.options())

    def counts(self, with_padding: bool) -> Any:
        counts = []
        for taps, size, (before, after) in zip(self.taps, self.space, self.asked, strict=True):
            low, high = (0, before + size + after) if with_padding else (before, before + size)
            counts.append(((low <= taps) & (taps < high)).sum(1))
        return functools.reduce(np.multiply.outer, counts)


@op("MaxPool")
def _max_pool(
    x: Array,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
    outputs: int,
) -> tuple[Array, ...]:
    windows = _Windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if outputs == 1 and not windows.is_dilated:
        return (nn.max_pool(x, kernel_shape, **windows.options()),)
    values = windows.gathered(x, extremes(x)[0])
    peaks = snp.max(values, -1, keepdims=True)
    order = (0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1])
    places = snp.transpose(flat_positions(tuple(x.shape[axis] for axis in order)), order)
    places = windows.gathered(places, -1)
    is_peak = snp.logical_or(snp.equal(values, peaks), snp.isnan(values))
    first = snp.argmax(snp.logical_and(is_peak, snp.greater_equal(places, 0)), -1, keepdims=True)
    return peaks[..., 0], snp.astype(snp.take_along_axis(places, first, -1)[..., 0], snp.int64)


@op("AveragePool", widens=True)
def _average_pool(
    x: Array,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Array:
    windows = _Windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and windows.is_dilated and windows.widths != windows.asked:
        # They differ on whether what a window overhangs is counted.
        raise UnsupportedError(
            "AveragePool with dilations, ceil_mode and count_include_pad is ambiguous here: "
            "ONNX's reference and ONNX Runtime disagree"
        )
    factors = math.prod(kernel_shape) / np.maximum(windows.counts(bool(count_include_pad)), 1)
    if (factors == 1).all():
        return windows.mean(x)
    return snp.multiply(windows.mean(x), bind_constant(factors.astype(x.dtype)))


@op("LpPool", widens=True)
def _lp_pool(
    x: Array,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    p: int = 2,
    pads: Any = None,
    strides: Any = None,
) -> Array:
    windows = _Windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    mean = windows.mean(snp.power(snp.abs(x), p))
    return snp.power(snp.multiply(mean, math.prod(kernel_shape)), 1 / p)


op("GlobalAveragePool")(lambda x: snp.mean(x, range(2, x.ndim), keepdims=True))
op("GlobalMaxPool")(lambda x: snp.max(x, range(2, x.ndim), keepdims=True))


@op("GlobalLpPool", widens=True)
def _global_lp_pool(x: Array, p: int = 2) -> Array:
    return snp.linalg.vector_norm(x, axis=tuple(range(2, x.ndim)), keepdims=True, ord=p)


@op("MaxUnpool", static=[2])
def _max_unpool(
    x: Array,
    positions: Array,
    output_shape: Any = None,
    *,
    kernel_shape: Any,
    pads: Any = None,
    strides: Any = None,
) -> Array:
    strides = strides or [1] * len(kernel_shape)
    widths = padding(x.shape[2:], kernel_shape, strides, pads, "NOTSET")
    sides = zip(x.shape[2:], strides, kernel_shape, widths, strict=True)
    space = [(size - 1) * step + window - sum(pair) for size, step, window, pair in sides]
    shape = output_shape or (*x.shape[:2], *space)
    flat = snp.at(snp.zeros(math.prod(shape), x.dtype))[snp.ravel(positions)].set(snp.ravel(x))
    return snp.reshape(flat, shape)
