"""Primitives that only move elements. Each maps coordinates, and folds into addresses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from staged.errors import DTypeError, ShapeError
from staged.ir import dtypes, scalar
from staged.ir.dtypes import NDArray, Shape
from staged.ir.graph import TensorType
from staged.ir.index import ZERO, Coords, Index, ravel, unravel
from staged.ir.primitive import Element, Kind, Operand, Primitive
from staged.ir.scalar import Expr


def _view(
    name: str,
    infer: Callable[..., TensorType],
    evaluate: Callable[..., Any],
    index: Callable[..., Expr],
    **rules: Any,
) -> Primitive:
    return Primitive(name, Kind.VIEW, infer, evaluate, index, cost=0, **rules)


def _replaced(values: tuple[Any, ...], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*values[:axis], *new, *values[axis + 1 :])


# broadcast: NumPy's rule, with trailing axes aligned.


def _broadcast_type(x: TensorType, shape: Shape) -> TensorType:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(x.shape) > len(shape) or any(old not in (1, new) for old, new in pairs):
        raise ShapeError(f"cannot broadcast {x} to {shape}", "Each axis must match or be 1.")
    return TensorType(shape, x.dtype)


def _broadcast_index(element: Element, x: Operand, shape: Shape) -> Expr:
    aligned = zip(element.coords[len(shape) - len(x.type.shape) :], x.type.shape, strict=True)
    return x.at(tuple(ZERO if size == 1 else index for index, size in aligned))


broadcast = _view("broadcast", _broadcast_type, np.broadcast_to, _broadcast_index, keeps_all=True)


# reshape: the same elements in row-major order.


def _reshape_type(x: TensorType, shape: Shape) -> TensorType:
    if math.prod(shape) != x.size:
        raise ShapeError(f"cannot reshape {x} to {shape}: {x.size} != {math.prod(shape)} elements")
    return TensorType(shape, x.dtype)


def _regroup(coords: Coords, old: Shape, new: Shape) -> Coords:
    """Maps each run of axes with equal products separately, to keep unrelated axes apart."""
    regrouped: list[Index] = []
    start = 0
    for stop in range(1, len(old) + 1):
        size, end = math.prod(old[start:stop]), len(regrouped)
        while end < len(new) and math.prod(new[len(regrouped) : end]) < size:
            end += 1
        if math.prod(run := new[len(regrouped) : end]) == size:
            regrouped += unravel(ravel(coords[start:stop], old[start:stop]), run)
            start = stop
    return (*regrouped, *[ZERO] * (len(new) - len(regrouped)))


reshape = _view(
    "reshape",
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    lambda element, x, shape: x.at(_regroup(element.coords, shape, x.type.shape)),
    keeps_all=True,
    place=lambda coords, x, shape: _regroup(coords, x.shape, shape),
)


# transpose: result axis i is operand axis `axes[i]`.


def _transpose_type(x: TensorType, axes: Shape) -> TensorType:
    if sorted(axes) != list(range(len(x.shape))):
        raise ShapeError(f"cannot transpose {x} by {axes}", "Name each axis exactly once.")
    return TensorType(tuple(x.shape[axis] for axis in axes), x.dtype)


def _transpose_index(element: Element, x: Operand, axes: Shape) -> Expr:
    return x.at(tuple(element.coords[axes.index(axis)] for axis in range(len(axes))))


transpose = _view(
    "transpose",
    _transpose_type,
    np.transpose,
    _transpose_index,
    keeps_all=True,
    place=lambda coords, x, axes: tuple(coords[axis] for axis in axes),
)


# slice: a `range` of positions along each axis. Steps may be negative.


def _slice_type(x: TensorType, ranges: tuple[range, ...]) -> TensorType:
    for size, taken in zip(x.shape, ranges, strict=True):
        if taken and not (0 <= taken[0] < size and 0 <= taken[-1] < size):
            raise ShapeError(f"{taken} is outside {x}")
    return TensorType(tuple(map(len, ranges)), x.dtype)


def _slice(x: NDArray, ranges: tuple[range, ...]) -> Any:
    return x[
        tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0)
              for r in ranges)
    ]  # fmt: skip


def _slice_index(element: Element, x: Operand, ranges: tuple[range, ...]) -> Expr:
    return x.at(tuple(i * r.step + r.start for i, r in zip(element.coords, ranges, strict=True)))


strided_slice = _view("slice", _slice_type, _slice, _slice_index)


# pad: (before, after) copies of a scalar around each axis.

Widths = tuple[tuple[int, int], ...]


def _pad_type(x: TensorType, fill: TensorType, widths: Widths) -> TensorType:
    if fill != TensorType((), x.dtype):
        raise ShapeError(f"cannot pad {x} with {fill}", "The fill value must be a scalar.")
    if len(widths) != len(x.shape) or any(min(pair) < 0 for pair in widths):
        raise ShapeError(f"cannot pad {x} by {widths}", "Give two widths of 0 or more per axis.")
    return TensorType(
        tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)), x.dtype
    )


def _pad(x: NDArray, fill: NDArray, widths: Widths) -> NDArray:
    sides = list(zip(x.shape, widths, strict=True))
    padded = np.full([size + sum(pair) for size, pair in sides], fill, x.dtype)
    padded[tuple(slice(before, before + size) for size, (before, _) in sides)] = x
    return padded


def _read_or(x: Operand, coords: Coords, otherwise: Expr) -> Expr:
    """The element of `x` where `coords` lie inside it. The read is clamped, so always safe."""
    sides = list(zip(coords, x.type.shape, strict=True))
    if not x.type.size or any(index.high < 0 or index.low >= size for index, size in sides):
        return otherwise
    value = x.at(tuple(index.clamp(0, size - 1) for index, size in sides))
    for index, size in sides:
        value = scalar.select_within(index, size, value, otherwise)
    return value


def _pad_index(element: Element, x: Operand, fill: Operand, widths: Widths) -> Expr:
    coords = tuple(i - before for i, (before, _) in zip(element.coords, widths, strict=True))
    return _read_or(x, coords, fill.at(()))


pad = _view("pad", _pad_type, _pad, _pad_index, keeps_all=True)


# concatenate


def _concatenate_type(*parts: TensorType, axis: int) -> TensorType:
    first = parts[0]
    for part in parts:
        same_rank = len(part.shape) == len(first.shape)
        if not same_rank or _replaced(part.shape, axis) != _replaced(first.shape, axis):
            raise ShapeError(
                f"cannot concatenate {first} and {part} along axis {axis}",
                "All other axes must be equal.",
            )
        if part.dtype != first.dtype:
            raise DTypeError(f"cannot concatenate {first} and {part}")
    length = sum(part.shape[axis] for part in parts)
    return TensorType(_replaced(first.shape, axis, length), first.dtype)


def _concatenate_index(element: Element, *parts: Operand, axis: int) -> Expr:
    value, position = scalar.constant(0, element.type.dtype), element.coords[axis]
    first = True
    for part in parts:
        size = part.type.shape[axis]
        if size and position.high >= 0 and position.low < size:
            read = part.at(_replaced(element.coords, axis, position.clamp(0, size - 1)))
            value = read if first else scalar.select_within(position, size, read, value)
            first = False
        position -= size
    return value


concatenate = _view(
    "concatenate",
    _concatenate_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    _concatenate_index,
)


# windows: slides a window along `axes`, and appends the window's axes. Pooling reduces over them.


def window_count(length: int, window: int, stride: int, dilation: int = 1) -> int:
    return (length - (window - 1) * dilation - 1) // stride + 1


def _windows_type(x: TensorType, axes: Shape, window: Shape, strides: Shape) -> TensorType:
    shape = list(x.shape)
    for axis, size, stride in zip(axes, window, strides, strict=True):
        if size > shape[axis]:
            raise ShapeError(f"a window of {window} does not fit in the padded input {x}")
        shape[axis] = window_count(shape[axis], size, stride)
    return TensorType((*shape, *window), x.dtype)


def _windows(x: NDArray, axes: Shape, window: Shape, strides: Shape) -> NDArray:
    steps = dict(zip(axes, strides, strict=True))
    every = np.lib.stride_tricks.sliding_window_view(x, window, axes)
    taken: NDArray = every[tuple(slice(None, None, steps.get(axis)) for axis in range(x.ndim))]
    return taken


def _windows_index(
    element: Element, x: Operand, axes: Shape, window: Shape, strides: Shape
) -> Expr:
    rank = len(x.type.shape)
    coords = list(element.coords[:rank])
    for axis, stride, offset in zip(axes, strides, element.coords[rank:], strict=True):
        coords[axis] = coords[axis] * stride + offset
    return x.at(tuple(coords))


windows = _view("windows", _windows_type, _windows, _windows_index)


# take: one axis is read at run-time positions, which are clamped into range.


def _take_type(x: TensorType, positions: TensorType, axis: int) -> TensorType:
    if not dtypes.is_integer(positions.dtype):
        raise DTypeError(f"cannot index with {positions}", "Indices must be integers.")
    if positions.size and not x.shape[axis]:
        raise ShapeError(f"cannot take elements from the empty axis {axis} of {x}")
    return TensorType(_replaced(x.shape, axis, *positions.shape), x.dtype)


def _take(x: NDArray, positions: NDArray, axis: int) -> Any:
    last = max(min(x.shape[axis] - 1, np.iinfo(positions.dtype).max), 0)
    return np.take(x, np.clip(positions, 0, last).astype(np.intp), axis)


def _take_index(element: Element, x: Operand, positions: Operand, axis: int) -> Expr:
    coords, stop = element.coords, axis + len(positions.type.shape)
    taken = element.lookup_axis(x.type.shape[axis])
    value = x.at((*coords[:axis], taken.index, *coords[stop:]))
    return scalar.make(
        "lookup", value.dtype, positions.at(coords[axis:stop]), value, bound=(taken,)
    )


take = _view("take", _take_type, _take, _take_index)


# store: the same value, kept in memory in row-major order. Only lowering introduces it.

store = _view(
    "store",
    lambda x, reason: x,
    lambda x, reason: x,
    lambda element, x, reason: x.at(element.coords),
    place=lambda coords, x, reason: coords,
)
