"""Questions about dtypes and shapes."""

from __future__ import annotations

from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.ir import dtypes
from staged.ir.dtypes import DType, Shape
from staged.ir.graph import TensorType
from staged.ir.tracing import Array, Tracer
from staged.numpy._promotion import is_number, operand, result_dtype

_KINDS = {
    "bool": dtypes.BOOLS,
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": "",
    "numeric": dtypes.NUMBERS,
}


def result_type(*arrays_and_dtypes: Any) -> DType:
    def stand_in(x: Any) -> Any:
        if is_number(x) or isinstance(x, Tracer):
            return x
        is_array = hasattr(x, "shape") and not isinstance(x, type | np.dtype)
        return TensorType((), dtypes.canonical(x.dtype if is_array else x))

    return result_dtype(*map(stand_in, arrays_and_dtypes))[0]


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion leads from one to the other."""
    return result_type(from_, to) == dtypes.canonical(to)


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ArgumentError(
            f"unknown kind {kind!r}", f"The kinds are {', '.join(map(repr, _KINDS))}."
        )
    found = dtypes.canonical(dtype)
    return found.kind in _KINDS[kind] if isinstance(kind, str) else found == dtypes.canonical(kind)


def shape(a: Array) -> Shape:
    return tuple(operand(a).shape)


def ndim(a: Array) -> int:
    return len(shape(a))


def size(a: Array, axis: int | None = None) -> int:
    return int(operand(a).size if axis is None else shape(a)[axis])
