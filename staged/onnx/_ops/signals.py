"""Fourier transforms, whose complex numbers are a last axis of two, and mel filters."""

from __future__ import annotations

from typing import Any

import numpy as np

import staged.numpy as snp
from staged.frontend import Array, bind_constant
from staged.onnx._graph import dtype_of
from staged.onnx._table import choice, one, op


def _joined(x: Array) -> Array:
    is_real = choice("the last axis", int(x.shape[-1]), {1: True, 2: False})
    return x[..., 0] if is_real else snp.add(x[..., 0], snp.multiply(x[..., 1], 1j))


def _spectrum(x: Array, size: int | None, axis: int, onesided: int) -> Array:
    if onesided and not snp.iscomplexobj(x):
        z = snp.fft.rfft(x, size, axis)
    else:
        z = snp.fft.fft(x, size, axis)
        z = snp.take(z, snp.arange(z.shape[axis] // 2 + 1), axis) if onesided else z
    return snp.stack([z.real, z.imag], -1)


@op("DFT", static=[1, 2], widens=True)
def _transform(
    x: Array, size: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Array:
    usual = 1 if opset < 20 else -2
    axis, size = range(x.ndim)[usual if axis is None else one(axis)], one(size)
    if not inverse:
        return _spectrum(_joined(x), size, axis, onesided)
    if onesided:
        return snp.fft.irfft(_joined(x), size, axis)[..., None]
    z = snp.fft.ifft(_joined(x), size, axis)
    return snp.stack([z.real, z.imag], -1)


@op("STFT", static=[1, 3], widens=True)
def _short_time_transform(
    x: Array, step: Any, window: Array = None, size: Any = None, onesided: int = 1
) -> Array:
    signal = x if x.ndim == 2 else _joined(x)  # Exporters leave out a real signal's last axis.
    size = one(size) or (signal.shape[1] if window is None else window.shape[0])
    starts = snp.arange((signal.shape[1] - size) // one(step) + 1) * one(step)
    frames = snp.take(signal, starts[:, None] + snp.arange(size), 1)
    return _spectrum(frames if window is None else frames * window, size, 2, onesided)


@op("staged.Phase", widens=True)
def _phase(y: Array, x: Array) -> Array:
    """A transform's zeros have any sign, which is not to choose between pi and -pi."""
    return snp.atan2(*(snp.where(snp.equal(part, 0), 0, part) for part in (y, x)))


@op("MelWeightMatrix", static=range(5))
def _mel_filters(*inputs: Any, output_datatype: int = 1) -> Array:
    bands, size, rate, *hertz = map(one, inputs)
    low, high = np.log1p(np.array(hertz) / 700)
    # The definition leaves the last step unused, and rounds each edge down to a bin.
    edges = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False)) * (size + 1) // rate
    first, peak, last, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(size // 2 + 1)[:, None]
    rising, falling = (
        1 - gap / np.maximum(width, 1)
        for gap, width in ((peak - bins, peak - first), (bins - peak, last - peak))
    )
    return bind_constant(np.minimum(rising, falling).clip(0).astype(dtype_of(output_datatype)))
