"""Primitives without operands. `literal` is in `staged.ir`, since tracing needs it."""

from __future__ import annotations

import numpy as np

from staged.ir import dtypes, scalar
from staged.ir.index import ZERO
from staged.ir.primitive import Element, Kind, Primitive
from staged.ir.sizes import fits
from staged.ir.tensor_type import TensorType


def _iota_type(size: int) -> TensorType:
    return TensorType((size,), dtypes.INT32 if fits(size, 2**31) else dtypes.INT64)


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

#: A size that varies, as a scalar.
size_value = Primitive(
    "size",
    Kind.CONSTANT,
    lambda size, dtype: TensorType((), dtype),
    lambda size, dtype: np.asarray(size, dtype),
    lambda element, size, dtype: scalar.make("position", dtype, index=ZERO + size),
    cost=0,
)
