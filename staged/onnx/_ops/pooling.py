"""Pools."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.errors import UnsupportedError
from staged.frontend import Array, bind_constant, maximum, varies
from staged.onnx._ops.convolution import padding, spans
from staged.onnx._ops.reductions import extremes
from staged.onnx._table import op


class Windows:
    """Where a pool's windows lie in `x`, from the attributes that all of ONNX's pools share."""

    def __init__(
        self,
        x: Array,
        *,
        kernel_shape: Any,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Any = None,
        pads: Any = None,
        strides: Any = None,
    ) -> None:
        self.window = window = kernel_shape
        self.space, reach = x.shape[2:], spans(window, dilations)
        self.strides, gaps = strides or [1] * len(window), dilations or [1] * len(window)
        self.is_dilated = any(gap > 1 for gap in gaps)
        #: The padding that the attributes ask for. `widths` also has what `ceil_mode` adds.
        self.asked = padding(self.space, reach, self.strides, pads, auto_pad)
        self.widths: list[tuple[int, int]] = []
        #: For each axis, the padded position of each window's taps.
        self.taps: list[Array] = []
        #: For each axis, how far the last window reaches beyond the padding that is asked for.
        self.overhangs: list[int] = []
        for at, (before, after) in enumerate(self.asked):
            size, step = self.space[at], self.strides[at]
            room = size + before + after - reach[at]
            # A window that would start in the padding at the end is left out.
            rounds_up = ceil_mode and auto_pad == "NOTSET"
            spare = max(min(step, reach[at] - after) - 1, 0) if rounds_up else 0
            count = (room + spare) // step + 1
            self.overhangs.append(maximum((count - 1) * step - room, 0) if spare else 0)
            self.widths.append((before, after + (spare if varies(size) else self.overhangs[at])))
            starts = (snp if varies(*self.space) else np).arange(count)[:, None] * step
            self.taps.append(starts + np.arange(window[at], dtype=np.int32) * gaps[at])

    def options(self) -> dict[str, Any]:
        return {"stride": self.strides, "padding": self.widths}

    def gathered(self, x: Array, fill: Any) -> Array:
        """Each window's elements, as [N, C, *windows, taps]. The padding is `fill`."""
        x = snp.pad(x, [(0, 0), (0, 0), *self.widths], constant_values=fill)
        for at, taps in enumerate(self.taps):
            taps = taps if varies(*self.space) else bind_constant(taps.astype(np.int32))
            x = snp.moveaxis(snp.take(x, taps, 2 + at), 3 + at, -1)
        return snp.reshape(x, (*x.shape[: 2 + len(self.taps)], math.prod(self.window)))

    def mean(self, x: Array) -> Array:
        """The mean of each window, with padding counted as zeros."""
        if self.is_dilated:
            return snp.mean(self.gathered(x, 0), -1)
        return nn.avg_pool(x, self.window, **self.options())

    def counts(self, with_padding: bool) -> Any:
        """How many taps of each window lie in the input, or in it and the padding asked for."""
        counts = []
        for taps, size, (before, after) in zip(self.taps, self.space, self.asked, strict=True):
            low, high = (0, before + size + after) if with_padding else (before, before + size)
            counts.append(((low <= taps) & (taps < high)).sum(1))
        return functools.reduce(lambda outer, inner: outer[..., None] * inner, counts)


@op("MaxPool", passes_to=Windows, moves=[0])
def max_pool(
    x: Array, *, storage_order: int = 0, outputs: int, **options: Any
) -> tuple[Array, ...]:
    windows = Windows(x, **options)
    if outputs == 1 and not windows.is_dilated:
        return (nn.max_pool(x, windows.window, **windows.options()),)
    values = windows.gathered(x, extremes(x)[0])
    peaks = snp.max(values, -1, keepdims=True)
    order = (0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1])
    places = snp.reshape(snp.arange(x.size), [x.shape[axis] for axis in order])
    places = windows.gathered(snp.transpose(places, order), -1)
    is_peak = snp.logical_or(snp.equal(values, peaks), snp.isnan(values))
    first = snp.argmax(snp.logical_and(is_peak, snp.greater_equal(places, 0)), -1, keepdims=True)
    return peaks[..., 0], snp.astype(snp.take_along_axis(places, first, -1)[..., 0], snp.int64)


@op("AveragePool", widens=True, passes_to=Windows)
def average_pool(x: Array, *, count_include_pad: int = 0, **options: Any) -> Array:
    windows = Windows(x, **options)
    if count_include_pad and windows.is_dilated and any(n > 0 for n in windows.overhangs):
        # The runtimes disagree on whether to count the taps that overhang the padding.
        raise UnsupportedError(
            "AveragePool with dilations, ceil_mode and count_include_pad is ambiguous here: "
            "ONNX's reference and ONNX Runtime disagree"
        )
    if windows.widths == (windows.asked if count_include_pad else [(0, 0)] * len(windows.asked)):
        return windows.mean(x)
    taps, counts = math.prod(windows.window), windows.counts(bool(count_include_pad))
    if varies(*windows.space):
        return snp.multiply(windows.mean(x), taps / snp.astype(snp.maximum(counts, 1), x.dtype))
    factors = taps / np.maximum(counts, 1)
    if (factors == 1).all():
        return windows.mean(x)
    return snp.multiply(windows.mean(x), bind_constant(factors.astype(x.dtype)))


@op("LpPool", widens=True, passes_to=Windows)
def _lp_pool(x: Array, *, p: int = 2, **options: Any) -> Array:
    windows = Windows(x, **options)
    mean = windows.mean(snp.power(snp.abs(x), p))
    return snp.power(snp.multiply(mean, math.prod(windows.window)), 1 / p)


op("GlobalAveragePool", widens=True)(lambda x: snp.mean(x, range(2, x.ndim), keepdims=True))
op("GlobalMaxPool", moves=[0])(lambda x: snp.max(x, range(2, x.ndim), keepdims=True))


@op("GlobalLpPool", widens=True)
def _global_lp_pool(x: Array, p: int = 2) -> Array:
    return snp.linalg.vector_norm(x, axis=tuple(range(2, x.ndim)), keepdims=True, ord=p)


@op("MaxUnpool", static=[2], moves=[0])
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
