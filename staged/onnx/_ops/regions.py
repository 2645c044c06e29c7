"""Ops that read an image at computed places, or add patches back into one."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import staged.numpy as snp
from staged.frontend import Array, maximum
from staged.onnx._ops.convolution import padding, per_channel, spans
from staged.onnx._table import choice, counted, op


@op("RoiAlign", widens=True)
def _roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Array:
    usual = "half_pixel" if opset >= 16 else "output_half_pixel"
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = choice(
        "coordinate_transformation_mode", coordinate_transformation_mode or usual, shifts
    )
    (count, channels, height, width), ends = x.shape, rois * spatial_scale - shift

    def taps(column: int, bins: int, size: int) -> tuple[Array, Array, Array, Array]:
        """Along one axis, as [regions, bins, taps]: positions, weights and whether they count.

        The last is the number of samples in each region's bins.
        """
        start, extent = ends[:, column, None, None], ends[:, column + 2] - ends[:, column]
        step = (extent if shift else snp.maximum(extent, 1))[:, None, None] / bins
        samples = snp.full_like(step, sampling_ratio) if sampling_ratio else snp.ceil(step)
        most = sampling_ratio or counted(snp.astype(snp.max(samples, initial=0), snp.int32))
        sample, side = (numbers := snp.arange(2 * maximum(most, 1))) // 2, numbers % 2
        at = start + snp.arange(bins)[:, None] * step + (sample + 0.5) * step / samples
        low = snp.floor(inside := snp.clip(at, 0, size - 1))
        weights = snp.where(side == 1, inside - low, 1 - (inside - low))
        weights = snp.where((at >= -1) & (at <= size) & (sample < samples), weights, 0)
        places = snp.minimum(snp.astype(low, snp.int32) + side, size - 1)
        return places, weights, sample < samples, samples

    def paired(down: Array, across: Array, join: Any) -> Array:
        both = join(down[:, :, None, :, None], across[:, None, :, None, :])
        return snp.reshape(both, (*both.shape[:3], both.shape[3] * both.shape[4]))

    down, across = taps(1, output_height, height), taps(0, output_width, width)
    rows = down[0] + snp.astype(images, snp.int32)[:, None, None] * height
    pixels = snp.reshape(snp.moveaxis(x, 1, -1), (count * height * width, channels))
    found = snp.take(pixels, paired(rows * width, across[0], snp.add), 0)
    found = found * paired(down[1], across[1], snp.multiply)[..., None]
    if choice("mode", mode, {"avg": True, "max": False}):
        pooled = snp.sum(found, 3) / snp.maximum(down[3] * across[3], 1)[..., None]
    else:  # The definition takes the largest of the weighted corners, and not of the samples.
        counts = paired(down[2], across[2], snp.logical_and)[..., None]
        pooled = snp.where(counts.any(3), snp.max(snp.where(counts, found, -snp.inf), 3), 0)
    return snp.moveaxis(pooled, -1, 1)


def _window_places(
    space: Any, window: Any, dilations: Any, pads: Any, strides: Any
) -> tuple[list[Array], list[int]]:
    """For each axis, where each tap of each window lies, as [taps, windows]; and their counts."""
    gaps, strides = dilations or [1] * len(window), strides or [1] * len(window)
    reach = spans(window, gaps)
    widths = padding(space, reach, strides, pads, "NOTSET")
    sides = zip(space, widths, reach, strides, strict=True)
    counts = [(size + sum(pair) - span) // step + 1 for size, pair, span, step in sides]
    taps, windows = (
        [snp.arange(math.prod(its)) // math.prod(its[n + 1 :]) % its[n] for n in range(len(its))]
        for its in (window, counts)
    )
    places = [
        taps[n][:, None] * gaps[n] + (windows[n] * strides[n] - widths[n][0])
        for n in range(len(window))
    ]
    return places, counts


def _flat(places: list[Array], space: Any) -> tuple[Array, Array]:
    """The offsets of these coordinates in an image, and whether they are inside it."""
    offsets = (at * math.prod(space[n + 1 :]) for n, at in enumerate(places))
    inside = ((at >= 0) & (at < size) for at, size in zip(places, space, strict=True))
    return functools.reduce(snp.add, offsets), functools.reduce(snp.logical_and, inside)


@op("Col2Im", static=[1, 2], widens=True)
def _columns_to_image(
    x: Array, space: Any, window: Any, dilations: Any = None, pads: Any = None, strides: Any = None
) -> Array:
    places, _ = _window_places(space, window, dilations, pads, strides)
    (offsets, inside), size = _flat(places, space), math.prod(space)
    patches = snp.reshape(x, (x.shape[0], x.shape[1] // offsets.shape[0], *offsets.shape))
    image = snp.zeros((*patches.shape[:2], size), x.dtype)
    image = snp.at(image)[:, :, snp.where(inside, offsets, size)].add(patches, mode="drop")
    return snp.reshape(image, (*patches.shape[:2], *space))


@op("DeformConv", multiplies=True)
def _deformable_conv(
    x: Array,
    filters: Array,
    shifts: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    offset_group: int = 1,
    pads: Any = None,
    strides: Any = None,
) -> Array:
    (count, channels, *space), (features, _, *window) = x.shape, filters.shape
    places, counts = _window_places(space, window, dilations, pads, strides)
    taps, size = places[0].shape
    shifts = snp.reshape(shifts, (count, offset_group, 1, taps, len(space), size))
    centres = [shifts[..., n, :] + snp.astype(at, x.dtype) for n, at in enumerate(places)]
    pixels = snp.reshape(x, (count, offset_group, channels // offset_group, math.prod(space)))
    terms = []
    for corner in itertools.product((0, 1), repeat=len(space)):
        corners = [snp.floor(at) + side for at, side in zip(centres, corner, strict=True)]
        shares = (1 - abs(at - its) for at, its in zip(centres, corners, strict=True))
        offsets, inside = _flat([snp.astype(its, snp.int32) for its in corners], space)
        offsets = snp.reshape(snp.where(inside, offsets, 0), (count, offset_group, 1, taps * size))
        found = snp.take_along_axis(pixels, offsets, -1).reshape(*pixels.shape[:3], taps, size)
        terms.append(snp.where(inside, found * functools.reduce(snp.multiply, shares), 0))
    sampled = functools.reduce(snp.add, terms)
    if mask is not None:
        sampled = sampled * snp.reshape(mask, (count, offset_group, 1, taps, size))
    depth = channels // group * taps
    y = snp.reshape(filters, (group, features // group, depth))
    y = snp.matmul(y, snp.reshape(sampled, (count, group, depth, size)))
    y = snp.reshape(y, (count, features, *counts))
    return y if bias is None else y + per_channel(bias, y.ndim)
