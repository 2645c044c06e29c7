"""`pad`, in every mode."""

from __future__ import annotations

from typing import Any

import numpy as np

from staged.errors import ArgumentError, ShapeError
from staged.ir.tracing import Array, Tracer, type_of
from staged.numpy import _reductions, _shapes
from staged.numpy._elementwise import rint
from staged.numpy._indexing import take
from staged.numpy._promotion import broadcast, operand
from staged.ops.rules import replaced

_COPYING = ("edge", "reflect", "symmetric", "wrap")
_STATISTICS: dict[str, Any] = {
    "maximum": _reductions.max,
    "minimum": _reductions.min,
    "mean": _reductions.mean,
}
_MODES = ("constant", "empty", *_COPYING, *_STATISTICS)


def pad(array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    """`pad_width` and `constant_values` are a value, a (before, after) pair, or one per axis."""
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
    if mode != "constant" and not x.shape[axis]:
        raise ShapeError(f"cannot extend the empty axis {axis} of {type_of(x)} with mode={mode!r}")
    if mode in _COPYING:
        return take(x, operand(np.pad(np.arange(x.shape[axis]), widths, mode).tolist()), axis)
    if mode in _STATISTICS:
        value = _STATISTICS[mode](x, axis, keepdims=True)
        fills = [value if value.dtype == x.dtype else rint(value)] * 2
    before, after = (
        broadcast(operand(fill, x.dtype), replaced(x.shape, axis, width))
        for fill, width in zip(fills, widths, strict=True)
    )
    return _shapes.concatenate([before, x, after], axis)
