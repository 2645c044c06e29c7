"""Normalisation. Statistics are at least float32, and the result has the input's dtype."""

from __future__ import annotations

from typing import Any

import staged.numpy as snp
from staged.errors import ShapeError
from staged.ir.tracing import Array, type_of
from staged.ops.calls import composite
from staged.ops.operands import as_axis, as_integer, widened
from staged.ops.rules import replaced


def _inverse_root(x: Array, epsilon: float) -> Array:
    return snp.reciprocal(snp.sqrt(snp.add(x, epsilon)))


def _affine(x: Array, scale: Array | None, bias: Array | None, dtype: Any) -> Array:
    x = x if scale is None else snp.multiply(x, scale)
    return snp.astype(x if bias is None else snp.add(x, bias), dtype)


@composite
def layer_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Any = -1,
    epsilon: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics along `axis`.

    `axis` is one axis or several. `scale` and `bias` broadcast against `x`, and a float `x` keeps
    its dtype.
    """
    x, dtype = widened(snp.asarray(x))
    centred = x - snp.mean(x, axis, keepdims=True)
    variance = snp.mean(centred * centred, axis, keepdims=True)
    return _affine(centred * _inverse_root(variance, epsilon), scale, bias, dtype)


@composite
def rms_norm(
    x: Array, scale: Array | None = None, *, axis: Any = -1, epsilon: float = 1e-6
) -> Array:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, with the mean along `axis`.

    `axis` is one axis or several. `scale` broadcasts against `x`, and a float `x` keeps its dtype.
    """
    x, dtype = widened(snp.asarray(x))
    mean_square = snp.mean(x * x, axis, keepdims=True)
    return _affine(x * _inverse_root(mean_square, epsilon), scale, None, dtype)


def per_channel(values: Array, x: Array, axis: int, name: str) -> Array:
    """A vector with one value per channel, shaped to broadcast along `axis` of `x`."""
    values = snp.asarray(values)
    if values.shape != (x.shape[axis],):
        raise ShapeError(
            f"{name} is {type_of(values)}, but {type_of(x)} has {x.shape[axis]} channels "
            f"along axis {axis}",
            "Give one value per channel.",
        )
    return snp.reshape(values, values.shape + (1,) * (x.ndim - axis - 1))


@composite
def group_norm(
    x: Array,
    groups: int,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> Array:
    """Layer norm within each of `groups` runs of channels, separately for each sample.

    The first axis holds the samples, and `axis` the channels. A group's statistics cover all the
    other axes too. `scale` and `bias` are [channels].
    """
    x, dtype = widened(snp.asarray(x))
    axis, groups = as_axis(axis, x.ndim), as_integer(groups, "groups")
    if not axis or groups < 1 or x.shape[axis] % groups:
        raise ShapeError(
            f"cannot divide axis {axis} of {type_of(x)} into {groups} groups of channels"
        )
    grouped = snp.reshape(x, replaced(x.shape, axis, groups, x.shape[axis] // groups))
    within = [at for at in range(1, grouped.ndim) if at != axis]
    normed = snp.reshape(layer_norm(grouped, axis=within, epsilon=epsilon), x.shape)
    scale = None if scale is None else per_channel(scale, x, axis, "scale")
    bias = None if bias is None else per_channel(bias, x, axis, "bias")
    return _affine(normed, scale, bias, dtype)


@composite
def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`: batch norm at inference.

    `axis` is the channel axis of `x`, and the other arrays are [channels]. It computes no
    statistics of its own.
    """
    x, dtype = widened(snp.asarray(x))
    axis = as_axis(axis, x.ndim)

    def channels(values: Array, name: str) -> Array:
        return snp.astype(per_channel(values, x, axis, name), x.dtype)

    # With frozen statistics the gain is invariant, so a call only subtracts, multiplies and adds.
    gain = _inverse_root(channels(variance, "variance"), epsilon)
    if scale is not None:
        gain = gain * channels(scale, "scale")
    shift = None if bias is None else channels(bias, "bias")
    return _affine(x - channels(mean, "mean"), gain, shift, dtype)
