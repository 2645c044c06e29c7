"""`pad`, in every mode."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staged.errors import ArgumentError, ShapeError
from staged.ir.sizes import is_below, maximum, most
from staged.ir.tracing import Array, Tracer, type_of
from staged.numpy import _reductions, _shapes
from staged.numpy._creation import arange
from staged.numpy._elementwise import clip, minimum, remainder, rint
from staged.numpy._indexing import take
from staged.ops.operands import broadcast, operand
from staged.ops.rules import replaced
from staged.ops.runs import Run

_SHORT_PIXEL = 16
_COPYING = ("edge", "reflect", "symmetric", "wrap")
_STATISTICS: dict[str, Any] = {
    "maximum": _reductions.max,
    "minimum": _reductions.min,
    "mean": _reductions.mean,
}
_MODES = ("constant", "empty", *_COPYING, *_STATISTICS)


def pad(array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    """`array`, extended at both ends of each axis.

    `pad_width` and `constant_values` are each one value, one (before, after) pair, or a pair for
    each axis. The widths must be known while tracing. `mode` says what the new elements are:

    "constant", "empty": `constant_values`, which may be traced if it is one value.
    "edge": the nearest element.
    "reflect", "symmetric": a mirror image, without and with the edge's own element.
    "wrap": the elements from the other end.
    "maximum", "minimum", "mean": that statistic of the whole line.
    """
    x = operand(array)
    if mode not in _MODES:
        raise ArgumentError(
            f"unknown mode {mode!r}", f"The modes are {', '.join(map(repr, _MODES))}."
        )
    if mode in ("constant", "empty") and (
        isinstance(constant_values, Tracer) or not np.ndim(constant_values)
    ):
        return _shapes.pad(x, pad_width, constant_values=constant_values)
    fills = _shapes.pair_per_axis(x, constant_values, "constant_values")
    for axis, widths in enumerate(_shapes.pad_widths(x, pad_width)):
        if any(widths):
            x = _pad_axis(x, axis, widths, mode, fills[axis])
    return x


def _pad_axis(x: Array, axis: int, widths: tuple[int, ...], mode: Any, fills: Any) -> Array:
    if mode != "constant" and x.shape[axis] < 1:
        raise ShapeError(f"cannot extend the empty axis {axis} of {type_of(x)} with mode={mode!r}")
    if mode in _COPYING and mode != "edge" and is_below(maximum(*widths), x.shape[axis]):
        return _with_slices(x, axis, widths[0], widths[1], mode)
    if mode in _COPYING:
        return take(x, _copied_positions(x.shape[axis], widths[0], widths[1], mode), axis)
    if mode in _STATISTICS:
        value = _STATISTICS[mode](x, axis, keepdims=True)
        fills = [value if value.dtype == x.dtype else rint(value)] * 2
    before, after = (
        broadcast(operand(fill, x.dtype), replaced(x.shape, axis, width))
        for fill, width in zip(fills, widths, strict=True)
    )
    return _shapes.concatenate([before, x, after], axis)


def _with_slices(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    """For widths below the size. The middle is then a plain copy."""
    size, skip = x.shape[axis], int(mode == "reflect")
    runs = [Run(before - 1 + skip, before, -1), Run.whole(size), Run(size - 1 - skip, after, -1)]
    runs = [Run(size - before, before), runs[1], Run(0, after)] if mode == "wrap" else runs
    parts = [_shapes.slice_axes(x, {axis: run}) for run in runs if run.length]
    pixel = math.prod(x.shape[axis + 1 :])
    if most(pixel) < _SHORT_PIXEL:  # A vector then runs across pixels.
        parts = [_shapes.reshape(y, (*x.shape[:axis], y.shape[axis] * pixel)) for y in parts]
    return _shapes.reshape(
        _shapes.concatenate(parts, axis), replaced(x.shape, axis, before + size + after)
    )


def _copied_positions(size: int, before: int, after: int, mode: str) -> Array:
    """For each position along the padded axis, the one that it is a copy of."""
    positions = arange(-before, size + after)
    if mode == "edge":
        return clip(positions, 0, size - 1)
    period = {"wrap": size, "symmetric": 2 * size, "reflect": maximum(2 * size - 2, 1)}[mode]
    phase = remainder(positions, period)
    return phase if mode == "wrap" else minimum(phase, period - (mode == "symmetric") - phase)
