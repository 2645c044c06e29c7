"""Discrete Fourier transforms, with NumPy's signatures, in n log n time for any length.

They work in complex64, or in complex128 for 64-bit input, and no `precision` narrows them to 16
bits. A length that is transformed must be known while tracing. `norm` says which direction is
divided by the length: "backward" (the default), "forward", or "ortho" for its root in both.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from staged.errors import ArgumentError, DTypeError, ShapeError, check_choice
from staged.ir import dtypes
from staged.ir.tracing import Array, bind, type_of
from staged.numpy._complex import conj, real
from staged.numpy._creation import arange
from staged.numpy._elementwise import divide, equal, multiply, remainder, subtract, where
from staged.numpy._shapes import expand_dims, pad, roll, slice_axes
from staged.ops.fourier import dft
from staged.ops.operands import as_axes, as_axis, as_integer, as_shape, operand
from staged.ops.refusal import refuse
from staged.ops.rules import replaced
from staged.ops.runs import Run

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_Axes = Sequence[int] | None


def _length(a: Array, n: Any, axis: int) -> int:
    length = operator.index(a.shape[axis]) if n is None else as_integer(n, "a transform's length")
    if length < 1:
        raise ShapeError(f"cannot transform axis {axis} of {type_of(a)} with a length of {length}")
    return length


def _transform(
    a: Array, axis: int, length: int, kept: int, inverse: bool, norm: str | None
) -> Array:
    check_choice("norm", norm := "backward" if norm is None else norm, _OPPOSITE)
    a = slice_axes(operand(a, dtypes.complex_of(a.dtype)), {axis: Run.of(a.shape[axis], 0, length)})
    if type(a.shape[axis]) is not int or not a.shape[axis]:
        a = pad(a, replaced(((0, 0),) * a.ndim, axis, (0, length - a.shape[axis])))
    found = bind(dft, a, axis=axis, length=length, kept=kept, inverse=inverse)
    if norm == ("forward" if inverse else "backward"):
        return found
    return multiply(
        found, operand(1 / (math.sqrt(length) if norm == "ortho" else length), found.real.dtype)
    )


def _whole(a: Array, n: Any, axis: int, norm: str | None, inverse: bool) -> Array:
    a = operand(a)
    length = _length(a, n, axis := as_axis(axis, a.ndim))
    return _transform(a, axis, length, length, inverse, norm)


def fft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The transform along `axis`, which is first cut to `n` elements, or padded with zeros."""
    return _whole(a, n, axis, norm, inverse=False)


def ifft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `fft`."""
    return _whole(a, n, axis, norm, inverse=True)


def rfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The first `n // 2 + 1` frequencies of a real signal. The rest are their conjugates."""
    if dtypes.is_complex((a := operand(a)).dtype):
        raise DTypeError(f"rfft needs a real signal, got {type_of(a)}", "Use fft.")
    length = _length(a, n, axis := as_axis(axis, a.ndim))
    return _transform(a, axis, length, length // 2 + 1, False, norm)


def irfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `rfft`: a real signal of `n` elements, by default an even number."""
    a = operand(a)
    axis = as_axis(axis, a.ndim)
    length = _length(a, 2 * a.shape[axis] - 2 if n is None else n, axis)
    a = slice_axes(a, {axis: Run.of(a.shape[axis], 0, length // 2 + 1)})
    is_own_conjugate = equal(remainder(multiply(arange(a.shape[axis]), 2), length), 0)
    counts = operand(where(is_own_conjugate, 1, 2), dtypes.real_part(dtypes.complex_of(a.dtype)))
    a = multiply(a, expand_dims(counts, range(1, a.ndim - axis)))
    return real(_transform(a, axis, length, length, True, norm))


def _opposite(norm: str | None) -> str:
    check_choice("norm", norm := "backward" if norm is None else norm, _OPPOSITE)
    return _OPPOSITE[norm]


def hfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The real transform of a Hermitian signal, of which `a` is the first half."""
    return irfft(conj(a), n, axis, _opposite(norm))


def ihfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `hfft`."""
    return conj(rfft(a, n, axis, _opposite(norm)))


def _along_each(
    each: Callable[..., Array],
    last: Callable[..., Array],
    a: Array,
    s: _Axes,
    axes: _Axes,
    norm: str | None,
) -> Array:
    """`last` takes the last of the axes. A real signal is its input or its result."""
    a = operand(a)
    found = as_axes(range(-len(s), 0) if axes is None and s is not None else axes, a.ndim)
    if s is not None and len(s) != len(found):
        raise ArgumentError(f"the lengths {tuple(s)} do not match the axes {found}")
    lengths: Sequence[Any] = s or [None] * len(found)
    steps = list(zip([each] * (len(found) - 1) + [last], lengths, found, strict=False))
    for transform, length, axis in steps if last is irfft else reversed(steps):
        a = transform(a, length, axis, norm)
    return a


def fftn(a: Array, s: _Axes = None, axes: _Axes = None, norm: str | None = None) -> Array:
    """`fft` with the lengths `s` along `axes`: by default all, or the last `len(s)`."""
    return _along_each(fft, fft, a, s, axes, norm)


def ifftn(a: Array, s: _Axes = None, axes: _Axes = None, norm: str | None = None) -> Array:
    """The inverse of `fftn`."""
    return _along_each(ifft, ifft, a, s, axes, norm)


def rfftn(a: Array, s: _Axes = None, axes: _Axes = None, norm: str | None = None) -> Array:
    """`fftn` of a real signal, with half of the frequencies along the last of `axes`."""
    return _along_each(fft, rfft, a, s, axes, norm)


def irfftn(a: Array, s: _Axes = None, axes: _Axes = None, norm: str | None = None) -> Array:
    """The inverse of `rfftn`."""
    return _along_each(ifft, irfft, a, s, axes, norm)


def _two(axes: Sequence[int]) -> Sequence[int]:
    if len(axes) != 2:
        raise ArgumentError(f"a 2-D transform needs two axes, got {axes}")
    return axes


def fft2(
    a: Array, s: _Axes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Array:
    """`fftn` along two axes."""
    return fftn(a, s, _two(axes), norm)


def ifft2(
    a: Array, s: _Axes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Array:
    """The inverse of `fft2`."""
    return ifftn(a, s, _two(axes), norm)


def rfft2(
    a: Array, s: _Axes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Array:
    """`rfftn` along two axes."""
    return rfftn(a, s, _two(axes), norm)


def irfft2(
    a: Array, s: _Axes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Array:
    """The inverse of `rfft2`."""
    return irfftn(a, s, _two(axes), norm)


def _frequencies(steps: Array, n: int, d: Array, dtype: Any) -> Array:
    result = dtypes.FLOAT32 if dtype is None else dtypes.canonical(dtype)
    wide = dtypes.accumulator(result)
    return operand(divide(operand(steps, wide), multiply(operand(d, wide), n)), result)


def fftfreq(n: int, d: Array = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequency of each result of `fft`, for `n` samples `d` apart. `device` is ignored."""
    steps = arange(*as_shape(n))
    return _frequencies(where(steps < (n + 1) // 2, steps, subtract(steps, n)), n, d, dtype)


def rfftfreq(n: int, d: Array = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequency of each result of `rfft`, for `n` samples `d` apart. `device` is ignored."""
    return _frequencies(arange(as_shape(n)[0] // 2 + 1), n, d, dtype)


def _shifted(x: Array, axes: Any, sign: int) -> Array:
    found = as_axes(axes, (x := operand(x)).ndim)
    return roll(x, [sign * (x.shape[axis] // 2) for axis in found], found) if found else x


def fftshift(x: Array, axes: Any = None) -> Array:
    """Moves the frequency 0 to the middle of `axes`, by default of all."""
    return _shifted(x, axes, 1)


def ifftshift(x: Array, axes: Any = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)


def __getattr__(name: str) -> NoReturn:
    refuse(__name__, name, __all__)
