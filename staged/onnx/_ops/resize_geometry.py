"""`Resize`'s sizes, and where each element of its result lies in its input."""

from __future__ import annotations

import itertools
import math
from fractions import Fraction
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.frontend import Array, NDArray, maximum, minimum, most, varies
from staged.onnx._table import choice, length

#: A scale that the file gives, or the exact ratio of a size that it gives to the input's.
_Scale = float | Fraction
#: ONNX Runtime takes a centre that is this near a half for a tie.
_NEAR_A_HALF = 1e-6
#: With a scale that is a multiple of 1/64, float32 chooses the elements that exact arithmetic does.
_FINEST_EXACT_SCALE, _EXACT_IN_FLOAT32 = 64, 2**21


def fixed_centres(
    mode: str, old: int, new: int, scale: _Scale, start: float, end: float
) -> NDArray:
    """Where each element of the result lies in the input."""
    if isinstance(scale, Fraction) and mode != "tf_crop_and_resize":
        return exact_centres(mode, old, new, scale)
    centres: NDArray = rounded_centres(mode, old, new, scale, start, end)
    halves = np.floor(centres).astype(np.float64) + 0.5
    return np.where(np.abs(centres - halves) <= _NEAR_A_HALF, halves, centres)


def rounded_centres(
    mode: str, old: int, new: int, scale: _Scale, start: float = 0, end: float = 1
) -> Array:
    """In float32, each step rounded as in ONNX Runtime: a last bit decides which is the nearest."""
    xp: Any = snp if varies(old, new) else np
    at = xp.arange(new, dtype=np.float32)
    factor, low, high = np.float32(scale), np.float32(start), np.float32(end)
    size, count = (xp.asarray(n, np.float32) for n in (old, new))
    half_pixel, gaps = (at + 0.5) / factor - 0.5, xp.maximum(count - 1, 1)
    offset = size / 2 * (1 - count / (factor * size))
    cropped = low * (size - 1) + at * (high - low) * (size - 1) / gaps
    wide = at if xp is snp else at.astype(np.float64)
    modes = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": offset + (wide + 0.5) / factor - 0.5,
        "pytorch_half_pixel": xp.where(count > 1, half_pixel, 0),
        "align_corners": at * (size - 1) / gaps,
        "asymmetric": at / factor,
        "tf_half_pixel_for_nn": (at + 0.5) / factor,
        "tf_crop_and_resize": xp.where(count > 1, cropped, (low + high) * (size - 1) / 2),
    }
    return choice("coordinate_transformation_mode", mode, modes).astype(np.float32)


def snapped(centres: Array) -> Array:
    """Traced centres, with those that ONNX Runtime takes for a tie made one."""
    halves = snp.floor(centres) + 0.5
    return snp.where(abs(centres - halves) <= _NEAR_A_HALF, halves, centres)


def exact_centres(mode: str, old: int, new: int, scale: Fraction) -> NDArray:
    """Each has one division, so that a centre which is whole or a half in theory is so in fact."""
    at = np.arange(new, dtype=np.float64)

    def unscaled(positions: NDArray) -> NDArray:
        return np.asarray(positions * scale.denominator / scale.numerator)

    modes = {
        "half_pixel": unscaled(at + 0.5) - 0.5,
        "half_pixel_symmetric": unscaled(at + 0.5 - new / 2) + (old - 1) / 2,
        "pytorch_half_pixel": unscaled(at + 0.5) - 0.5 if new > 1 else 0 * at,
        "align_corners": at * (old - 1) / max(new - 1, 1),
        "asymmetric": unscaled(at),
        "tf_half_pixel_for_nn": unscaled(at + 0.5),
    }
    centres: NDArray = choice("coordinate_transformation_mode", mode, modes)
    return centres


def varying_centres(mode: str, old: int, new: int, scale: _Scale | None) -> tuple[Array, int]:
    """`exact_centres` where a size varies, as integers and their common denominator."""
    up, down = (new, old) if scale is None else scale.as_integer_ratio()
    up = maximum(up, 1)
    is_small = most(4 * (new + 1) * (down + old) + 4 * old * up) < 2**31
    at = snp.arange(new, dtype=snp.int32 if is_small else snp.int64)
    half_pixel = (2 * at + 1) * down - up
    modes = {
        "half_pixel": lambda: (half_pixel, 2 * up),
        "half_pixel_symmetric": lambda: (half_pixel + (old * up - new * down), 2 * up),
        "pytorch_half_pixel": lambda: (half_pixel * minimum(new - 1, 1), 2 * up),
        "align_corners": lambda: (at * (old - 1), maximum(new - 1, 1)),
        "asymmetric": lambda: (at * down, up),
        "tf_half_pixel_for_nn": lambda: (half_pixel + up, 2 * up),
    }
    centres: tuple[Array, int] = choice("coordinate_transformation_mode", mode, modes)()
    return centres


def is_exact(scale: _Scale | None) -> bool:
    """Whether exact arithmetic chooses the elements that ONNX Runtime does for this scale."""
    return not isinstance(scale, float) or scale.as_integer_ratio()[1] <= _FINEST_EXACT_SCALE


def _scaled(size: int, scale: float) -> int:
    up, down = scale.as_integer_ratio()
    if varies(size) and is_exact(scale) and size * up < (_EXACT_IN_FLOAT32 if down > 1 else 2**24):
        return size * up // down
    # In float32, as the scales are: 10 * 0.7 must be 7.
    if varies(size):
        found = snp.multiply(snp.asarray(size, snp.float32), np.float32(scale))
        return length(snp.astype(found, snp.int32), math.floor(most(size) * scale * 1.001))
    return math.floor(np.float32(int(size)) * np.float32(scale))


def _ratio(new: int, old: int) -> Fraction | None:
    if not varies(new, old):
        return Fraction(new, old)
    return Fraction(times) if not varies(times := new // old) and times * old == new else None


def sizes_and_scales(
    old: list[int], scales: Any, sizes: Any, policy: str
) -> tuple[list[int], list[Any]]:
    """The result's sizes, and each axis's `_Scale`, or None for a ratio that varies."""
    if not sizes:
        scales = list(map(float, scales))
        return list(itertools.starmap(_scaled, zip(old, scales, strict=True))), scales
    if policy == "stretch":
        return sizes, list(itertools.starmap(_ratio, zip(sizes, old, strict=True)))
    old = list(map(int, old))
    scales = [Fraction(int(new), size) for new, size in zip(sizes, old, strict=True)]
    pick = choice("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})
    scale = pick(scales)
    return [int(scale * size + 0.5) for size in old], [scale] * len(old)
