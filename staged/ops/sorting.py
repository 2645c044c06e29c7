"""The order of short rows. NaN is larger than everything, and equal elements keep their order."""

from __future__ import annotations

import numpy as np

from staged.ir import dtypes, scalar
from staged.ir.dtypes import NDArray
from staged.ir.primitive import Element, Kind, Operand, Primitive
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import bind

#: So that a row of 64-bit keys and their positions fits in any Vulkan device's shared memory.
LONGEST_ROW = 1024


def _evaluate(x: NDArray, descending: bool) -> NDArray:
    x = x.astype(dtypes.accumulator(x.dtype))
    if not descending:
        return np.argsort(x, kind="stable").astype(np.int32)
    backwards = _evaluate(x[..., ::-1], descending=False)[..., ::-1]
    return np.asarray(x.shape[-1] - 1 - backwards)


def _index(element: Element, x: Operand, descending: bool) -> scalar.Expr:
    (axis,), (*row, place) = element.reduction_axes(x.type.shape[-1:]), element.coords
    key = x.at((*row, axis.index))
    return scalar.make("order", dtypes.INT32, key, index=place, bound=(axis,), detail=descending)


#: Sorts along the last axis, which has up to `LONGEST_ROW` numbers, and may have several.
argsort: Primitive = Primitive(
    "argsort",
    Kind.SORT,
    lambda x, descending: TensorType(x.shape, dtypes.INT32),
    _evaluate,
    _index,
    cost=32,
    batching=lambda xp, batched, x, descending: bind(argsort, x, descending=descending),
)
