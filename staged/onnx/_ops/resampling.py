"""`Resize` and `GridSample`, as weighted sums of taps: a matrix product would be narrowed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.frontend import Array, NDArray, bind_constant, varies
from staged.onnx._ops.resize_geometry import (
    exact_centres,
    fixed_centres,
    is_exact,
    rounded_centres,
    sizes_and_scales,
    snapped,
    varying_centres,
)
from staged.onnx._table import choice, op

_NEAREST: dict[str, Callable[[Any, Array], Array]] = {
    "round_prefer_floor": lambda xp, x: xp.ceil(x - 0.5),
    "round_prefer_ceil": lambda xp, x: xp.floor(x + 0.5),
    "floor": lambda xp, x: xp.floor(x),
    "ceil": lambda xp, x: xp.ceil(x),
}


def _cubic(xp: Any, distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))


@op("Resize", static=[1, 2, 3], moves=[0])
def resize(
    x: Array,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    axes = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    olds, dtype = [x.shape[axis] for axis in axes], x.dtype
    mapping = coordinate_transformation_mode
    crops = mapping == "tf_crop_and_resize"
    sizes, scales = sizes_and_scales(olds, scales, sizes, keep_aspect_ratio_policy)
    roi = roi if crops and roi else [0] * len(axes) + [1] * len(axes)
    radius = choice("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    x = snp.astype(x, snp.result_type(dtype, snp.float32)) if radius else x
    outside = np.False_
    for at, (axis, old, new, scale) in enumerate(zip(axes, olds, sizes, scales, strict=True)):
        start, end, shape = roi[at], roi[len(axes) + at], (new,) + (1,) * (x.ndim - 1 - axis)
        if (new, scale, start, end) == (old, 1, 0, 1):
            continue
        if crops or (antialias and radius and scale is None):
            old, new = int(old), int(new)
            scale = Fraction(new, old) if scale is None else scale
        xp: Any = snp if varies(old, new) else np
        if xp is snp and isinstance(scale, float) and (radius or not is_exact(scale)):
            centres = snapped(rounded_centres(mapping, old, new, scale))
            if not radius:
                chosen = choice("nearest_mode", nearest_mode, _NEAREST)(snp, centres)
                x = _taken(x, snp.astype(chosen, snp.int32), axis)
                continue
            below = snp.astype(snp.floor(centres), snp.int32)
            beyond = snp.astype(centres - snp.floor(centres), x.dtype)
        elif xp is snp:
            if not radius:
                x = _varying_nearest(x, axis, new, scale, mapping, nearest_mode)
                continue
            top, bottom = varying_centres(mapping, old, new, scale)
            below, beyond = top // bottom, snp.astype(top % bottom, x.dtype) / bottom
        else:
            centres = fixed_centres(mapping, old, new, scale, start, end)
            if crops:
                outside = outside | ((centres < 0) | (centres > old - 1)).reshape(-1, *shape[1:])
            if not radius:
                x = _taken(x, choice("nearest_mode", nearest_mode, _NEAREST)(np, centres), axis)
                continue
            below, beyond = np.floor(centres), centres - np.floor(centres).astype(np.float64)
        stretch = max(float(1 / scale), 1) if antialias else 1
        reach = math.ceil(radius * stretch)
        steps = np.arange(1 - reach, 1 + reach, dtype=np.int32)[:, None]
        taps, distances = below + steps, abs(beyond - steps) / stretch
        weights = _cubic(xp, distances, cubic_coeff_a) if radius > 1 else (1 - distances).clip(0)
        weights = weights * ((taps >= 0) & (taps < old)) if exclude_outside else weights
        weights = weights / xp.where((total := weights.sum(0)) == 0, 1, total)
        factors = weights.T.astype(x.dtype).reshape(taps.shape[1], 2 * reach, *shape[1:])
        factors = factors if xp is snp else bind_constant(factors)
        x = snp.sum(snp.multiply(_taken(x, taps.T, axis), factors), axis + 1)
    if outside.any():
        x = snp.where(
            bind_constant(np.asarray(outside)), snp.asarray(extrapolation_value, x.dtype), x
        )
    return snp.astype(snp.rint(x) if radius and dtype.kind in "iu" else x, dtype)


def _varying_nearest(x: Array, axis: int, new: int, scale: Any, mode: str, rounding: str) -> Array:
    nearest = choice("nearest_mode", rounding, _NEAREST)
    if scale and scale == (times := int(scale)) and mode != "align_corners":
        # The pattern is the same for each element, so two of them show it.
        sample = nearest(np, exact_centres(mode, 2, 2 * times, Fraction(times))).clip(0, 1)
        if np.array_equal(sample, np.arange(2).repeat(times)):
            return snp.repeat(x, times, axis)
    top, bottom = varying_centres(mode, x.shape[axis], new, scale)
    shifts = {"round_prefer_floor": bottom - 1, "round_prefer_ceil": bottom, "ceil": 2 * bottom - 1}
    return _taken(x, (2 * top + shifts.get(rounding, 0)) // (2 * bottom), axis)


def _taken(x: Array, positions: NDArray, axis: int) -> Array:
    if not isinstance(positions, np.ndarray):
        return snp.take(x, snp.maximum(positions, 0), axis)
    size = int(x.shape[axis])
    positions = positions.clip(0, size - 1).astype(np.int32)
    times = len(positions) // size
    if np.array_equal(positions, np.arange(size).repeat(times)):
        return snp.repeat(x, times, axis)  # A view, which costs nothing.
    return snp.take(x, bind_constant(positions), axis)


@op("GridSample", widens=True)
def _grid_sample(
    x: Array, grid: Array, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    radius = choice("mode", mode.removeprefix("bi"), {"nearest": 0, "linear": 1, "cubic": 2})
    choice("padding_mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    (count, channels, *space), margin = x.shape, 0 if align_corners else 0.5
    margins = int(2 * margin)
    points = snp.reshape(grid, (count, -1, len(space)))

    def inside(position: Array, size: int) -> Array:
        if padding_mode == "reflection" and (span := size - 1 + margins) > 0:
            return span - margin - abs(snp.remainder(position + margin, 2 * span) - span)
        return position if padding_mode == "zeros" else snp.clip(position, 0, size - 1)

    def taps(axis: int, size: int) -> list[tuple[Array, Array, Array]]:
        """Each is an offset in the flat image, a weight, and whether it lies within the image."""
        centre = (points[..., -1 - axis] + 1) / 2 * (size - 1 + margins) - margin
        centre = centre if radius > 1 else inside(centre, size)
        found = []
        for step in range(1 - radius, 1 + radius) or [0]:
            tap = snp.floor(centre) + step if radius else snp.rint(centre)
            distance, tap = abs(tap - centre), inside(tap, size)
            weight = _cubic(snp, distance, -0.75) if radius > 1 else 1 - radius * distance
            stride = math.prod(space[axis + 1 :])
            offset = snp.astype(snp.clip(tap, 0, size - 1), snp.int32) * stride
            found.append((offset, weight, (tap >= 0) & (tap <= size - 1)))
        return found

    flat, terms = snp.reshape(x, (count, channels, -1)), []
    for corner in itertools.product(*itertools.starmap(taps, enumerate(space))):
        offset, weight, within = (
            functools.reduce(join, parts)[:, None]
            for join, parts in zip(
                (snp.add, snp.multiply, snp.logical_and), zip(*corner, strict=True), strict=True
            )
        )
        terms.append(snp.where(within, snp.take_along_axis(flat, offset, -1), 0) * weight)
    total = functools.reduce(snp.add, terms)
    return snp.astype(snp.reshape(total, (count, channels, *grid.shape[1:-1])), x.dtype)
