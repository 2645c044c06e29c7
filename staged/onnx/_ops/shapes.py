"""Ops that make tensors, or rearrange them by what is known while tracing."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.errors import ShapeError
from staged.frontend import (
    MOST_SYMBOLS,
    Array,
    NDArray,
    bind_constant,
    finds_sizes,
    maximum,
    minimum,
    most,
    same,
    settled_value,
    varies,
)
from staged.onnx._graph import dtype_of
from staged.onnx._table import EVERY_INPUT, choice, counted, length, one, op, several, static


def integers(values: Any) -> Array:
    if varies(*values) if isinstance(values, tuple) else varies(values):
        return snp.asarray(values, np.int64)
    return bind_constant(np.array(values, np.int64))


def along(x: Array, axis: int, index: Any) -> Any:
    """The key that applies `index` to one axis."""
    return (slice(None),) * range(x.ndim)[axis] + (index,)


op("Shape", unread=[0])(lambda x, start=0, end=None: integers(x.shape[start:end]))
op("Size", unread=[0])(lambda x: integers(x.size))
op("Transpose", moves=[0])(lambda x, perm=None: snp.transpose(x, perm))
op("Squeeze", static=[1], moves=[0])(lambda x, axes=None: snp.squeeze(x, axes))
op("Unsqueeze", static=[1], moves=[0])(lambda x, axes: snp.expand_dims(x, axes))
op("Tile", static=[1], moves=[0])(lambda x, repeats: snp.tile(x, repeats))


@op("Concat", moves=EVERY_INPUT)
def _concatenate(*parts: Array, axis: int) -> Array:
    sizes = [part.shape[axis] for part in parts]
    if len(set(filter(varies, sizes))) <= MOST_SYMBOLS or not finds_sizes():
        return snp.concatenate(parts, axis)
    # A detector joins a list for each class. All that follows would be in terms of every length.
    lengths = snp.stack([snp.asarray(size, snp.int32) for size in sizes])
    shape, starts = list(parts[0].shape), snp.cumsum(lengths) - lengths
    shape[axis] = counted(snp.sum(lengths), sum(map(most, sizes)))
    whole = snp.zeros(shape, snp.result_type(*parts))
    for at, part in enumerate(parts):
        places = along(whole, axis, starts[at] + snp.arange(sizes[at]))
        whole = snp.at(whole)[places].set(part, unique_indices=True)
    return whole


@op("Constant")
def _constant(
    value: NDArray | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Array:
    if value is not None:
        return bind_constant(value)
    if value_float is None and value_floats is None:
        return integers(value_ints if value_int is None else value_int)
    return bind_constant(np.array(value_floats if value_float is None else value_float, np.float32))


@op("ConstantOfShape", static=[0], unread=[0])
def _constant_of_shape(sizes: Array, value: NDArray | None = None) -> Array:
    shape = static(sizes, reads_arguments=False)
    return snp.zeros(shape) if value is None else snp.full(shape, value.reshape(())[()])


@op("Range", static=[0, 1, 2], unread=[0, 1, 2])
def _range(*bounds: Array, stash_type: int = 1) -> Array:
    dtype = bounds[0].dtype
    wide = dtype if dtype.kind in "iu" else snp.result_type(dtype, snp.float32)
    if any(settled_value(bound) is None for bound in bounds):
        return snp.astype(
            _computed_range(*(snp.asarray(x, wide).reshape(()) for x in bounds)), dtype
        )
    start, limit, delta = (one(static(bound)) for bound in bounds)
    if varies(start, limit, delta):
        return snp.astype(snp.arange(start, limit, delta, dtype=wide), dtype)
    if dtype.kind in "iu":
        count = len(range(start, limit, delta))
    else:
        count = max(math.ceil((wide.type(limit) - wide.type(start)) / wide.type(delta)), 0)
    steps = snp.arange(count, dtype=wide)
    steps = steps if delta == 1 else snp.multiply(steps, delta)
    return snp.astype(snp.add(steps, start) if start else steps, dtype)


def _computed_range(start: Array, limit: Array, delta: Array) -> Array:
    is_whole = start.dtype.kind in "iu"
    steps = -((start - limit) // delta) if is_whole else snp.ceil((limit - start) / delta)
    count = length(snp.maximum(snp.astype(steps, snp.int64), 0))
    return start + snp.arange(count, dtype=start.dtype) * delta


@op("EyeLike", unread=[0])
def _eye_like(x: Array, dtype: int = 0, k: int = 0) -> Array:
    rows, columns = x.shape
    return snp.eye(rows, columns, k, dtype_of(dtype) if dtype else x.dtype)


@op("Reshape", static=[1], moves=[0])
def _reshape(x: Array, shape: list[int], allowzero: int = 0) -> Array:
    def meant(at: int, size: int) -> int:
        is_plain = allowzero or (at < x.ndim and size == x.shape[at]) or not same(size, 0)
        return size if is_plain else x.shape[at]

    return snp.reshape(x, list(itertools.starmap(meant, enumerate(several(shape)))))


@op("Flatten", moves=[0])
def _flatten(x: Array, axis: int = 1) -> Array:
    return snp.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@op("Expand", static=[1], unread=[1], moves=[0])
def _expand(x: Array, shape: Array) -> Array:
    wanted = several(static(shape, reads_arguments=False))
    sizes = itertools.zip_longest(reversed(x.shape), reversed(wanted), fillvalue=1)
    return snp.broadcast_to(x, [own if size == 1 else size for own, size in sizes][::-1])


@op("Slice", static=[1, 2, 3, 4], unread=[1, 2], moves=[0])
def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts, ends, key = _positions(starts), _positions(ends), [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else several(axes)
    steps = [1] * len(starts) if steps is None else several(steps)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if any(hasattr(position, "shape") for position in (start, end)):
            x = _computed_slice(x, axis, start, end, step)
        else:
            # Backwards from before the first element, ONNX takes that element and Python does not.
            key[axis] = slice(start if step > 0 else maximum(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


def _positions(given: Any) -> list[Any]:
    """Each as a number or a size if it is known, and otherwise as a scalar."""
    if isinstance(given, list):
        return given
    if (known := settled_value(given)) is not None:
        return several(known.tolist())
    return list(snp.unstack(snp.ravel(given)))


def _computed_slice(x: Array, axis: int, start: Any, end: Any, step: int) -> Array:
    """Only its length is a size, so a row costs one compilation wherever it is."""
    size, last = x.shape[axis], x.shape[axis] - (step < 0)

    def clamped(position: Any, low: int) -> Array:
        position = snp.asarray(position, snp.int64)
        return snp.clip(snp.where(position < 0, position + size, position), low, last)

    first, stop = clamped(start, 0), clamped(end, -(step < 0))
    count = length(snp.maximum(-((first - stop) // step), 0), size)
    if isinstance(start, int) and start == 0 and step == 1:
        return x[along(x, axis, slice(count))]
    return snp.take(x, snp.astype(first + snp.arange(count) * step, snp.int32), axis)


def split_into(x: Array, sizes: list[int], axis: int) -> list[Array]:
    if sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise ShapeError(f"cannot split an axis of {x.shape[axis]} into {sizes}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[along(x, axis, slice(*pair))] for pair in edges]


@op("Split", static=[1], moves=[0])
def _split(
    x: Array, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Array, ...]:
    if not split:
        count, length = num_outputs or outputs, x.shape[axis]
        each = -(-length // count)
        split = [minimum(each, maximum(length - at * each, 0)) for at in range(count)]
    return tuple(split_into(x, split, axis))


@op("Pad", static=[1, 3], moves=[0, 2])
def pad(
    x: Array, pads: list[int], fill: Array = None, axes: Any = None, mode: str = "constant"
) -> Array:
    widths, key = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    axes = range(x.ndim) if axes is None else axes
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = maximum(before, 0), maximum(after, 0)
        length = x.shape[axis] + (sum(widths[axis]) if mode == "constant" else 0)
        key[axis] = slice(maximum(-before, 0), maximum(length + minimum(after, 0), 0))
    if mode != "constant":
        modes = {name: name for name in ("edge", "reflect", "wrap")}
        return snp.pad(x[tuple(key)], widths, choice("mode", mode, modes))
    fill = snp.zeros((), x.dtype) if fill is None or not fill.size else snp.reshape(fill, ())
    return snp.pad(x, widths, constant_values=fill)[tuple(key)]


@op("DepthToSpace", moves=[0])
def _depth_to_space(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    (count, channels, height, width), side = x.shape, blocksize
    depth = channels // side**2
    modes = {
        "DCR": ((side, side, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, side, side), (0, 1, 4, 2, 5, 3)),
    }
    parts, order = choice("mode", mode, modes)
    blocks = snp.transpose(snp.reshape(x, (count, *parts, height, width)), order)
    return snp.reshape(blocks, (count, depth, height * side, width * side))


@op("SpaceToDepth", moves=[0])
def _space_to_depth(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    (count, channels, height, width), side = x.shape, blocksize
    order = choice("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = snp.reshape(x, (count, channels, height // side, side, width // side, side))
    shape = count, channels * side**2, height // side, width // side
    return snp.reshape(snp.transpose(blocks, order), shape)
