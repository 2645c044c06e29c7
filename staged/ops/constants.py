"""Primitives without operands. `literal` is in `staged.ir`, since tracing needs it."""

from __future__ import annotations

import numpy as np

from staged.ir import dtypes, scalar
from staged.ir.graph import TensorType
from staged.ir.primitive import Element, Kind, Primitive


def _iota_type(size: int) -> TensorType:
    return TensorType((size,), dtypes.INT32 if size <= 2**31 else dtypes.INT64)


def _iota_index(element: Element, size: int) -> scalar.Expr:
    return scalar.make("position", element.type.dtype, index=element.coords[0])


iota = Primitive(
    "iota",
    Kind.CONSTANT,
    _iota_type,
    lambda size: np.arange(size, dtype=_iota_type(size).dtype),
    _iota_index,
    cost=0,
)
