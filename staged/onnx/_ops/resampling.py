"""`Resize` and `GridSample`, as weighted sums of taps. A product would be narrowed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.frontend import Array, NDArray, bind_constant
from staged.onnx._table import choice, op

_NEAREST: dict[str, Callable[[NDArray], NDArray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic(xp: Any, distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))


def _centres(mode: str, old: int, new: int, scale: float, start: float, end: float) -> NDArray:
    """Where each element of the result lies in the input."""
    at, width = np.arange(new, dtype=np.float64), scale * old
    half_pixel = (at + 0.5) / scale - 0.5
    corners = at * (old - 1) / max(new - 1, 1)
    cropped = start * (old - 1) + corners * (end - start)
    centres: NDArray = choice(
        "coordinate_transformation_mode",
        mode,
        {
            "half_pixel": half_pixel,
            "half_pixel_symmetric": half_pixel + old / 2 * (1 - new / width),
            "pytorch_half_pixel": half_pixel if new > 1 else 0 * at,
            "align_corners": corners,
            "asymmetric": at / scale,
            "tf_half_pixel_for_nn": (at + 0.5) / scale,
            "tf_crop_and_resize": cropped if new > 1 else 0 * at + (start + end) * (old - 1) / 2,
        },
    )
    return centres


def _sizes_and_scales(
    old: list[int], scales: Any, sizes: Any, policy: str
) -> tuple[list[int], list[float]]:
    if not sizes:  # In float32, as the scales are: 10 * 0.7 must be 7.
        products = np.float32(old) * np.float32(scales)  # type: ignore[arg-type]
        return np.floor(products).astype(int).tolist(), scales
    scales = [new / size for new, size in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return sizes, scales
    scale = choice("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})(
        scales
    )
    return [int(scale * size + 0.5) for size in old], [scale] * len(old)


@op("Resize", static=[1, 2, 3])
def _resize(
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
    sizes, scales = _sizes_and_scales(olds, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = roi if crops and roi else [0] * len(axes) + [1] * len(axes)
    radius = choice("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    x = snp.astype(x, snp.result_type(dtype, snp.float32)) if radius else x
    outside = np.False_
    for at, (axis, old, new, scale) in enumerate(zip(axes, olds, sizes, scales, strict=True)):
        start, end, shape = roi[at], roi[len(axes) + at], (new,) + (1,) * (x.ndim - 1 - axis)
        if (new, scale, start, end) == (old, 1, 0, 1):
            continue
        centres = _centres(coordinate_transformation_mode, old, new, scale, start, end)
        outside = (
            outside | ((centres < 0) | (centres > old - 1)).reshape(shape) if crops else outside
        )
        if not radius:
            # Rounded first, so that a centre which is whole or a half in theory is so in fact.
            x = _taken(x, choice("nearest_mode", nearest_mode, _NEAREST)(centres.round(5)), axis)
            continue
        stretch = max(1 / scale, 1) if antialias else 1
        reach = math.ceil(radius * stretch)
        taps = np.floor(centres) + np.arange(1 - reach, 1 + reach)[:, None]
        distances = np.abs(taps - centres) / stretch
        weights = _cubic(np, distances, cubic_coeff_a) if radius > 1 else (1 - distances).clip(0)
        weights = weights * ((taps >= 0) & (taps < old)) if exclude_outside else weights
        weights = weights / np.where((total := weights.sum(0)) == 0, 1, total)
        factors = bind_constant(weights.T.astype(x.dtype).reshape(new, -1, *shape[1:]))
        x = snp.sum(snp.multiply(_taken(x, taps.T, axis), factors), axis + 1)
    if outside.any():
        x = snp.where(
            bind_constant(np.asarray(outside)), snp.asarray(extrapolation_value, x.dtype), x
        )
    return snp.astype(snp.rint(x) if radius and dtype.kind in "iu" else x, dtype)


def _taken(x: Array, positions: NDArray, axis: int) -> Array:
    size = x.shape[axis]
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
    points = snp.reshape(grid, (count, -1, len(space)))

    def inside(position: Array, size: int) -> Array:
        if padding_mode == "reflection" and (span := size - 1 + 2 * margin):
            return span - margin - abs(snp.remainder(position + margin, 2 * span) - span)
        return position if padding_mode == "zeros" else snp.clip(position, 0, size - 1)

    def taps(axis: int, size: int) -> list[tuple[Array, Array, Array]]:
        """Each is an offset in the flat image, a weight, and whether it lies within the image."""
        centre = (points[..., -1 - axis] + 1) / 2 * (size - 1 + 2 * margin) - margin
        centre = centre if radius > 1 else inside(centre, size)
        found = []
        for step in range(1 - radius, 1 + radius) or [0]:
            tap = snp.floor(centre) + step if radius else snp.rint(centre)
            distance, tap = abs(tap - centre), inside(tap, size)
            weight = _cubic(snp, distance, -0.75) if radius > 1 else 1 - radius * distance
            offset = snp.astype(snp.clip(tap, 0, size - 1), snp.int32) * math.prod(
                space[axis + 1 :]
            )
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
