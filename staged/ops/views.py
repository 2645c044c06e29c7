"""Primitives that only move elements. Each maps coordinates, and folds into addresses."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from staged.errors import DTypeError, ShapeError
from staged.ir import scalar
from staged.ir.dtypes import NDArray, Shape
from staged.ir.index import ZERO, Coords, Index, ravel, unravel
from staged.ir.primitive import Element, Kind, Operand, Primitive
from staged.ir.scalar import Expr
from staged.ir.sizes import fits, least, maximum, most
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind
from staged.ops.rules import Batched, all_batched, dilate, replaced
from staged.ops.runs import Run, clipped


def _view(
    name: str,
    infer: Callable[..., TensorType],
    evaluate: Callable[..., Any],
    index: Callable[..., Expr],
    **rules: Any,
) -> Primitive:
    def derivative(
        xp: Any, at: int, t: Array, out: Array, *operands: Array, **params: Any
    ) -> Array:
        return bind(primitive, *replaced(tuple(map(xp.zeros_like, operands)), at, t), **params)

    primitive = Primitive(
        name, Kind.VIEW, infer, evaluate, index, cost=0, derivative=derivative, **rules
    )
    return primitive


# broadcast: NumPy's rule, with trailing axes aligned.


def _broadcast_type(x: TensorType, shape: Shape) -> TensorType:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(x.shape) > len(shape) or any(old != 1 and old != new for old, new in pairs):
        raise ShapeError(f"cannot broadcast {x} to {shape}", "Each axis must match or be 1.")
    return TensorType(shape, x.dtype)


def _broadcast_index(element: Element, x: Operand, shape: Shape) -> Expr:
    aligned = zip(element.coords[len(shape) - len(x.type.shape) :], x.type.shape, strict=True)
    return x.at(tuple(ZERO if size == 1 else index for index, size in aligned))


def _broadcast_pullback(xp: Any, at: int, t: Array, out: Array, x: Array, shape: Shape) -> Array:
    aligned = (1,) * (len(shape) - x.ndim) + x.shape
    spread = [axis for axis, size in enumerate(aligned) if size != shape[axis]]
    return t.sum(spread).reshape(x.shape)


def _broadcast_batch(xp: Any, batched: Batched, x: Array, shape: Shape) -> Array:
    aligned = x.reshape(x.shape[0], *(1,) * (len(shape) + 1 - x.ndim), *x.shape[1:])
    return xp.broadcast_to(aligned, (x.shape[0], *shape))


broadcast = _view(
    "broadcast",
    _broadcast_type,
    np.broadcast_to,
    _broadcast_index,
    keeps_all=True,
    pullback=_broadcast_pullback,
    batching=_broadcast_batch,
)


# reshape: the same elements in row-major order.


def _reshape_type(x: TensorType, shape: Shape) -> TensorType:
    if math.prod(shape) != x.size:
        raise ShapeError(f"cannot reshape {x} to {shape}: {x.size} != {math.prod(shape)} elements")
    return TensorType(shape, x.dtype)


def _regroup(coords: Coords, old: Shape, new: Shape) -> Coords:
    """Coordinates in `old` as coordinates in `new`, a shape of the same size.

    Each run of axes with equal products is mapped separately, to keep unrelated axes apart.
    """
    regrouped: list[Index] = []
    start = 0
    for stop in range(1, len(old) + 1):
        size, left = math.prod(old[start:stop]), new[len(regrouped) :]
        products = list(itertools.accumulate(left, operator.mul, initial=1))
        if size in products:
            run = left[: products.index(size)]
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
    pullback=lambda xp, at, t, out, x, shape: t.reshape(x.shape),
    batching=lambda xp, batched, x, shape: x.reshape((x.shape[0], *shape)),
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
    pullback=lambda xp, at, t, out, x, axes: t.transpose(np.argsort(axes)),
    batching=lambda xp, batched, x, axes: x.transpose([0, *(axis + 1 for axis in axes)]),
)


# slice: a `Run` of positions along each axis.


def _slice_type(x: TensorType, runs: tuple[Run, ...]) -> TensorType:
    for size, run in zip(x.shape, runs, strict=True):
        if least(run.length) and any(
            most(p) < 0 or least(p - size) >= 0 for p in (run.start, run.last)
        ):
            raise ShapeError(f"{run} is outside {x}")
    return TensorType(tuple(run.length for run in runs), x.dtype)


def _slice(x: NDArray, runs: tuple[Run, ...]) -> Any:
    strided = x[tuple(slice(run.start, None, run.step) for run in runs)]
    return strided[tuple(slice(run.length) for run in runs)]


def _slice_index(element: Element, x: Operand, runs: tuple[Run, ...]) -> Expr:
    return x.at(tuple(i * r.step + r.start for i, r in zip(element.coords, runs, strict=True)))


def _slice_pullback(
    xp: Any, at: int, t: Array, out: Array, x: Array, runs: tuple[Run, ...]
) -> Array:
    for axis, (run, size) in enumerate(zip(runs, x.shape, strict=True)):
        t, first = (t, run.start) if run.step > 0 else (xp.flip(t, axis), run.last)
        t = dilate(xp, t, axis, abs(run.step), clipped(first, 0, size), size)
    return t


strided_slice: Primitive = _view(
    "slice",
    _slice_type,
    _slice,
    _slice_index,
    pullback=_slice_pullback,
    batching=lambda xp, batched, x, runs: bind(
        strided_slice, x, runs=(Run.whole(x.shape[0]), *runs)
    ),
)


# pad: (before, after) copies of a scalar around each axis.

Widths = tuple[tuple[int, int], ...]


def _pad_type(x: TensorType, fill: TensorType, widths: Widths) -> TensorType:
    if fill != TensorType((), x.dtype):
        raise ShapeError(f"cannot pad {x} with {fill}", "The fill value must be a scalar.")
    if len(widths) != len(x.shape) or not all(fits(0, n) for pair in widths for n in pair):
        raise ShapeError(f"cannot pad {x} by {widths}", "Give two widths of 0 or more per axis.")
    return TensorType(
        tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)), x.dtype
    )


def _pad(x: NDArray, fill: NDArray, widths: Widths) -> NDArray:
    sides = list(zip(x.shape, widths, strict=True))
    # In the operand's own order, since copying across it is several times slower.
    padded = np.full_like(x, fill, shape=[size + sum(pair) for size, pair in sides])
    padded[tuple(slice(before, before + size) for size, (before, _) in sides)] = x
    return padded


def _held_inside(index: Index, size: int) -> Index:
    """An operand that is empty only at some calls has room for one element along each axis."""
    return index.clamp(0, maximum(size - 1, 0))


def _read_or(x: Operand, coords: Coords, otherwise: Expr) -> Expr:
    """The element of `x` at `coords`, or `otherwise` outside it. The read itself is clamped."""
    sides = list(zip(coords, x.type.shape, strict=True))
    if not x.type.size or any(index.is_outside(size) for index, size in sides):
        return otherwise
    value = x.at(tuple(_held_inside(index, size) for index, size in sides))
    for index, size in sides:
        value = scalar.select_within(index, size, value, otherwise)
    return value


def _pad_index(element: Element, x: Operand, fill: Operand, widths: Widths) -> Expr:
    coords = tuple(i - before for i, (before, _) in zip(element.coords, widths, strict=True))
    return _read_or(x, coords, fill.at(()))


def _pad_pullback(
    xp: Any, at: int, t: Array, out: Array, x: Array, fill: Array, widths: Widths
) -> Array:
    if at == 1:
        return xp.where(xp.pad(xp.ones(x.shape, bool), widths), 0, t)
    return t[tuple(slice(start, start + n) for (start, _), n in zip(widths, x.shape, strict=True))]


def _pad_batch(xp: Any, batched: Batched, x: Array, fill: Array, widths: Widths) -> Array:
    if not batched[1]:
        return bind(pad, x, fill, widths=((0, 0), *widths))
    x, fill = all_batched(xp, batched, x, fill)
    inside = xp.pad(xp.ones(x.shape[1:], bool), widths)
    return xp.where(inside, xp.pad(x, ((0, 0), *widths)), fill.reshape(-1, *[1] * len(widths)))


pad = _view(
    "pad", _pad_type, _pad, _pad_index, keeps_all=True, pullback=_pad_pullback, batching=_pad_batch
)


# concatenate


def _concatenate_type(*parts: TensorType, axis: int) -> TensorType:
    first = parts[0]
    for part in parts:
        same_rank = len(part.shape) == len(first.shape)
        if not same_rank or replaced(part.shape, axis) != replaced(first.shape, axis):
            raise ShapeError(
                f"cannot concatenate {first} and {part} along axis {axis}",
                "All other axes must be equal.",
            )
        if part.dtype != first.dtype:
            raise DTypeError(f"cannot concatenate {first} and {part}")
    length = sum(part.shape[axis] for part in parts)
    return TensorType(replaced(first.shape, axis, length), first.dtype)


def _concatenate_index(element: Element, *parts: Operand, axis: int) -> Expr:
    value, position = None, element.coords[axis]
    for part in parts:
        size = part.type.shape[axis]
        if size and not position.is_outside(size):
            read = part.at(replaced(element.coords, axis, _held_inside(position, size)))
            value = read if value is None else scalar.select_within(position, size, read, value)
        position -= size
    return value or scalar.constant(0, element.type.dtype)


def _concatenate_pullback(
    xp: Any, at: int, t: Array, out: Array, *parts: Array, axis: int
) -> Array:
    start = sum(part.shape[axis] for part in parts[:at])
    return t[(slice(None),) * axis + (slice(start, start + parts[at].shape[axis]),)]


concatenate = _view(
    "concatenate",
    _concatenate_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    _concatenate_index,
    pullback=_concatenate_pullback,
    batching=lambda xp, batched, *parts, axis: xp.concat(
        all_batched(xp, batched, *parts), axis + 1
    ),
)


# windows: slides a window along `axes`, and appends the window's axes. Pooling reduces over them.


def window_count(length: int, window: int, stride: int, dilation: int = 1) -> int:
    return (length - (window - 1) * dilation - 1) // stride + 1


def _windows_type(x: TensorType, axes: Shape, window: Shape, strides: Shape) -> TensorType:
    shape = list(x.shape)
    for axis, size, stride in zip(axes, window, strides, strict=True):
        if not fits(size, shape[axis]):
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


def _windows_pullback(
    xp: Any, at: int, t: Array, out: Array, x: Array, axes: Shape, window: Shape, strides: Shape
) -> Array:
    for axis, size, stride in reversed(list(zip(axes, window, strides, strict=True))):
        if t.shape[axis] == 1 or size <= stride:  # The windows do not overlap.
            spaced = xp.pad(t, [(0, 0)] * (t.ndim - 1) + [(0, maximum(stride - size, 0))])
            shape = replaced(t.shape[:-1], axis, t.shape[axis] * spaced.shape[-1])
            t = dilate(
                xp, xp.moveaxis(spaced, -1, axis + 1).reshape(shape), axis, 1, 0, x.shape[axis]
            )
        else:
            t = sum(
                dilate(xp, t[..., tap], axis, stride, tap, x.shape[axis]) for tap in range(size)
            )
    return t


def _windows_batch(xp: Any, batched: Batched, x: Array, axes: Shape, **params: Any) -> Array:
    return bind(windows, x, axes=tuple(axis + 1 for axis in axes), **params)


windows = _view(
    "windows",
    _windows_type,
    _windows,
    _windows_index,
    pullback=_windows_pullback,
    batching=_windows_batch,
)


# anew: the same value, as one that is new. So what is computed from it is not shared.
anew: Primitive = _view(
    "anew",
    lambda x: x,
    lambda x: x,
    lambda element, x: x.at(element.coords),
    pullback=lambda xp, at, t, out, x: t,
    batching=lambda xp, batched, x: bind(anew, x),
)

# bitcast: the same bits as another dtype of that size, 32 or 64 bits. Only lowering introduces it.
bitcast = _view(
    "bitcast",
    lambda x, dtype: TensorType(x.shape, dtype),
    lambda x, dtype: x.view(dtype),
    lambda element, x, dtype: scalar.make("bitcast", dtype, x.at(element.coords)),
)

# store: the same value, kept in memory in row-major order. Only lowering introduces it.

store = _view(
    "store",
    lambda x, reason: x,
    lambda x, reason: x,
    lambda element, x, reason: x.at(element.coords),
    place=lambda coords, x, reason: coords,
)

# copy: as `store`, into a buffer that a loop, a branch or an update will then overwrite. `tag`
# keeps equal copies apart.

copy = _view(
    "copy",
    lambda x, reason, tag: x,
    lambda x, reason, tag: x,
    lambda element, x, reason, tag: x.at(element.coords),
    pinned=True,
)
