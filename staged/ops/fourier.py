"""The discrete Fourier transform of complex numbers, along one axis and without scaling."""

from __future__ import annotations

from typing import Any

import numpy as np

from staged.ir.dtypes import COMPLEX128, NDArray
from staged.ir.primitive import Kind, Primitive
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind
from staged.ops.rules import Batched, replaced


def _type(x: TensorType, axis: int, length: int, kept: int, inverse: bool) -> TensorType:
    return TensorType(replaced(x.shape, axis, kept), x.dtype)


def _evaluate(x: NDArray, axis: int, length: int, kept: int, inverse: bool) -> NDArray:
    transform, norm = (np.fft.ifft, "forward") if inverse else (np.fft.fft, "backward")
    whole = transform(x.astype(COMPLEX128), length, axis, norm)  # type: ignore[arg-type]
    return whole[(slice(None),) * axis + (slice(kept),)].astype(x.dtype)


def _pullback(xp: Any, at: int, t: Array, out: Array, x: Array, **params: Any) -> Array:
    """The transform's matrix is symmetric."""
    return bind(dft, t, **{**params, "kept": x.shape[params["axis"]]})


def _batching(xp: Any, batched: Batched, x: Array, axis: int, **params: Any) -> Array:
    return bind(dft, x, axis=axis + 1, **params)


#: The first `kept` frequencies of its operand, once zeros have brought that up to `length`.
dft: Primitive = Primitive(
    "dft",
    Kind.COMPOUND,
    _type,
    _evaluate,
    derivative=lambda xp, at, t, out, x, **params: bind(dft, t, **params),
    pullback=_pullback,
    batching=_batching,
)
