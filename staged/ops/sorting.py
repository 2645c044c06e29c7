"""Sorting along the last axis. NaN comes last, and equal elements keep their order."""

from __future__ import annotations

from typing import Any

import numpy as np

from staged.errors import DTypeError
from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.primitive import Kind, Primitive
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind


def _ordered(x: TensorType, descending: bool) -> TensorType:
    if dtypes.is_complex(x.dtype):
        raise DTypeError(f"cannot sort {x}, as complex numbers have no order")
    return x


def _argsort(x: NDArray, descending: bool) -> NDArray:
    x = x.astype(dtypes.accumulator(x.dtype))
    if not descending:
        return np.argsort(x, kind="stable").astype(np.int32)
    backwards = _argsort(x[..., ::-1], descending=False)[..., ::-1]
    return np.asarray(x.shape[-1] - 1 - backwards)


def _in_order(xp: Any, at: int, t: Array, out: Array, x: Array, descending: bool) -> Array:
    return xp.take_along_axis(t, bind(argsort, x, descending=descending), -1)


argsort: Primitive = Primitive(
    "argsort",
    Kind.COMPOUND,
    lambda x, descending: TensorType(_ordered(x, descending).shape, dtypes.INT32),
    _argsort,
    batching=lambda xp, batched, x, descending: bind(argsort, x, descending=descending),
)

sort: Primitive = Primitive(
    "sort",
    Kind.COMPOUND,
    _ordered,
    lambda x, descending: np.take_along_axis(x, _argsort(x, descending), -1),
    derivative=_in_order,
    batching=lambda xp, batched, x, descending: bind(sort, x, descending=descending),
)
