"""Ops that combine or order the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.frontend import Array, least
from staged.onnx._ops.elementwise import divide
from staged.onnx._ops.indexing import grid
from staged.onnx._ops.shapes import along
from staged.onnx._table import one, op, several, static


def _reduction(name: str, reduce: Callable[..., Array]) -> None:
    @op(f"Reduce{name}", static=[1], widens=True)
    def reduction(
        x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        every = [] if noop_with_empty_axes else range(x.ndim)
        axes = tuple(every if axes is None or axes == [] else several(axes))
        return snp.astype(reduce(x, axes, keepdims=bool(keepdims)), x.dtype)


def extremes(x: Array) -> tuple[Any, Any]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype == bool else (-math.inf, math.inf)


def _mean(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if x.dtype.kind not in "iu":
        return snp.mean(x, axes, keepdims=keepdims)
    total = snp.sum(x, axes, keepdims=keepdims)
    return divide(total, snp.asarray(math.prod(x.shape[axis] for axis in axes), total.dtype))


def _sum_of_squares(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return snp.sum(snp.square(x), axes, keepdims=keepdims)


def _length(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if x.dtype.kind not in "iu":
        return snp.sqrt(_sum_of_squares(x, axes, keepdims))
    total = _sum_of_squares(snp.astype(snp.abs(x), snp.uint64), axes, keepdims)
    # A float32 root has 24 bits. One step of Newton's method leaves it exact or one too large.
    root = snp.maximum(snp.astype(snp.sqrt(snp.astype(total, snp.float32)), snp.uint64), 1)
    root = snp.maximum(snp.right_shift(snp.add(root, snp.floor_divide(total, root)), 1), 1)
    return snp.where(snp.greater(root, snp.floor_divide(total, root)), snp.subtract(root, 1), root)


_reduction("Sum", snp.sum)
_reduction("Prod", snp.prod)
_reduction("Mean", _mean)
_reduction(
    "Max", lambda x, *a, **k: snp.max(x, *a, **k, initial=None if least(x.size) else extremes(x)[0])
)
_reduction(
    "Min", lambda x, *a, **k: snp.min(x, *a, **k, initial=None if least(x.size) else extremes(x)[1])
)
_reduction("SumSquare", _sum_of_squares)
_reduction("L1", lambda x, *a, **k: snp.sum(snp.abs(x), *a, **k))
_reduction("L2", _length)
_reduction("LogSum", lambda x, *a, **k: snp.log(snp.sum(x, *a, **k)))
_reduction("LogSumExp", nn.logsumexp)


def _position_of_extreme(name: str, find: Callable[..., Array]) -> None:
    @op(name)
    def position(x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        found = find(snp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        found = snp.subtract(x.shape[axis] - 1, found) if select_last_index else found
        return snp.astype(found, snp.int64)


_position_of_extreme("ArgMax", snp.argmax)
_position_of_extreme("ArgMin", snp.argmin)


def _running(name: str, accumulate: Callable[..., Array]) -> None:
    @op(name, static=[1], widens=True)
    def running(x: Array, axis: Any, exclusive: int = 0, reverse: int = 0) -> Array:
        axis = one(axis)
        y = snp.flip(x, axis) if reverse else x
        y = accumulate(y, axis=axis, include_initial=bool(exclusive))
        y = snp.astype(y[along(y, axis, slice(x.shape[axis]))], x.dtype)
        return snp.flip(y, axis) if reverse else y


_running("CumSum", snp.cumulative_sum)
_running("CumProd", snp.cumulative_prod)


@op("TopK", static=[1], unread=[1], moves=[0])
def _top_k(
    x: Array, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    k = k if isinstance(k, int) else one(static(k, reads_arguments=False))
    reversed_order = snp.bitwise_not if x.dtype.kind in "iu" else snp.negative
    _, positions = nn.top_k(x if largest else reversed_order(x), k, axis=axis)
    return snp.take_along_axis(x, positions, axis), snp.astype(positions, snp.int64)


def _along_rows(name: str, function: Callable[[Array, int], Array]) -> None:
    @op(name, widens=True)
    def along_rows(x: Array, axis: int | None = None, *, opset: int) -> Array:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Before opset 13, a row ran over every axis from `axis` on.
        first = range(x.ndim)[1 if axis is None else axis]
        rows = snp.reshape(x, (*x.shape[:first], math.prod(x.shape[first:])))
        return snp.reshape(function(rows, -1), x.shape)


def _hardmax(x: Array, axis: int) -> Array:
    return snp.astype(snp.equal(snp.argmax(x, axis, keepdims=True), grid(x.shape, axis)), x.dtype)


_along_rows("Softmax", nn.softmax)
_along_rows("LogSoftmax", nn.log_softmax)
_along_rows("Hardmax", _hardmax)
