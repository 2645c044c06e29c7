"""Ops that pick or place elements by the values of a tensor."""

from __future__ import annotations

from typing import Any

import staged.numpy as snp
from staged.frontend import Array, constant_value, varies
from staged.onnx._ops.shapes import along
from staged.onnx._table import choice, one, op

_COMBINERS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def grid(shape: tuple[int, ...], axis: int) -> Array:
    """Each element's position along one axis, to broadcast against `shape`."""
    return snp.reshape(snp.arange(shape[axis]), (-1,) + (1,) * len(shape[axis:][1:]))


@op("Gather", moves=[0])
def _gather(x: Array, positions: Array, axis: int = 0) -> Array:
    known = None if positions.ndim else constant_value(positions)
    if known is not None and -x.shape[axis] <= known.item() < x.shape[axis]:
        return x[along(x, axis, known.item())]  # A view, which costs nothing.
    return snp.take(x, positions, axis)


@op("GatherElements", moves=[0])
def _gather_elements(x: Array, positions: Array, axis: int = 0) -> Array:
    key = [slice(size) for size in positions.shape]
    key[axis] = slice(None)
    return snp.take_along_axis(x[tuple(key)], positions, axis)


@op("GatherND", moves=[0])
def _gather_nd(x: Array, positions: Array, batch_dims: int = 0) -> Array:
    batch = [grid(positions.shape[:-1], axis) for axis in range(batch_dims)]
    return snp.at(x)[(*batch, *snp.unstack(positions, axis=-1))].get()


def _scattered(x: Array, key: Any, updates: Array, reduction: str) -> Array:
    if reduction == "mean":  # The old value counts as one of the terms.
        dtype = snp.int64 if x.dtype.kind in "iu" else snp.float32
        wide = snp.astype(x, x.dtype if x.itemsize == 8 else dtype)
        counts = _scattered(snp.ones_like(wide), key, snp.ones((), wide.dtype), "add")
        total = _scattered(wide, key, snp.astype(updates, wide.dtype), "add")
        divide = snp.floor_divide if x.dtype.kind in "iu" else snp.divide
        return snp.astype(divide(total, counts), x.dtype)
    return getattr(snp.at(x)[tuple(key)], choice("reduction", reduction, _COMBINERS))(updates)


@op("Scatter", moves=[0, 2])
@op("ScatterElements", moves=[0, 2])
def _scatter_elements(
    x: Array, positions: Array, updates: Array, axis: int = 0, reduction: str = "none"
) -> Array:
    key = [grid(positions.shape, at) for at in range(x.ndim)]
    key[axis] = positions
    return _scattered(x, key, updates, reduction)


@op("ScatterND", moves=[0, 2])
def _scatter_nd(x: Array, positions: Array, updates: Array, reduction: str = "none") -> Array:
    return _scattered(x, snp.unstack(positions, axis=-1), updates, reduction)


@op("TensorScatter", moves=[0, 1])
def _tensor_scatter(
    cache: Array, update: Array, starts: Array = None, mode: str = "linear", axis: int = -2
) -> Array:
    cache, update = (snp.moveaxis(x, axis, 1) for x in (cache, update))
    positions = snp.arange(update.shape[1])
    positions = positions if starts is None else snp.add(starts[:, None], positions)
    if choice("mode", mode, {"linear": False, "circular": True}):
        positions = snp.remainder(positions, cache.shape[1])
    return snp.moveaxis(snp.at(cache)[grid(update.shape[:2], 0), positions].set(update), 1, axis)


@op("OneHot", static=[1], moves=[2])
def _one_hot(classes: Array, depth: Any, values: Array, axis: int = -1) -> Array:
    count = one(depth)
    count = count if varies(count) else int(count)
    classes = snp.astype(classes, snp.int64)
    classes = snp.where(snp.less(classes, 0), snp.add(classes, count), classes)
    hits = snp.equal(snp.expand_dims(classes, -1), snp.arange(count))
    return snp.moveaxis(snp.where(hits, values[1], values[0]), -1, axis)


@op("Trilu", moves=[0])
def _trilu(x: Array, k: Array = None, upper: int = 1) -> Array:
    diagonal = snp.subtract(grid(x.shape, -1), grid(x.shape, -2))
    kept = (snp.greater_equal if upper else snp.less_equal)(diagonal, 0 if k is None else k)
    return snp.where(kept, x, snp.zeros((), x.dtype))


@op("ReverseSequence", moves=[0])
def reverse_sequence(x: Array, lengths: Array, batch_axis: int = 1, time_axis: int = 0) -> Array:
    lengths = snp.reshape(lengths, grid(x.shape, batch_axis).shape)
    time = grid(x.shape, time_axis)
    positions = snp.where(snp.less(time, lengths), snp.subtract(lengths, snp.add(time, 1)), time)
    return snp.take_along_axis(
        x, snp.expand_dims(positions, range(x.ndim - positions.ndim)), time_axis
    )
