"""Questions about dtypes and shapes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.ir import dtypes
from staged.ir.dtypes import DType, Shape
from staged.ir.sizes import Symbolic
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, Tracer
from staged.ops.operands import is_number, operand, result_dtype

_KINDS = {
    "bool": dtypes.BOOLS,
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMBERS,
}


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that these arrays, dtypes and Python numbers promote to, by JAX's rules.

    Unlike in NumPy, an integer with a float gives that float's dtype, however narrow it is.
    """

    def stand_in(x: Any) -> Any:
        if is_number(x) or isinstance(x, Tracer | Symbolic):
            return x
        is_array = hasattr(x, "shape") and not isinstance(x, type | np.dtype)
        return TensorType((), dtypes.canonical(x.dtype if is_array else x))

    return result_dtype(*map(stand_in, arrays_and_dtypes))[0]


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether `from_` with `to` promotes to `to`. Values may be lost: int64 to float16 is true."""
    return result_type(from_, to) == dtypes.canonical(to)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a dtype, the name of a kind, or a tuple of those.

    The kinds are "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" and "numeric".
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ArgumentError(
            f"unknown kind {kind!r}", f"The kinds are {', '.join(map(repr, _KINDS))}."
        )
    found = dtypes.canonical(dtype)
    return found.kind in _KINDS[kind] if isinstance(kind, str) else found == dtypes.canonical(kind)


def shape(a: Array) -> Shape:
    """The size of each axis of an array, a number or a nested list."""
    return tuple(operand(a).shape)


def ndim(a: Array) -> int:
    """The number of axes of an array, a number or a nested list."""
    return len(shape(a))


def size(a: Array, axis: int | None = None) -> int:
    """The number of elements of `a`, or its size along one `axis`."""
    return math.prod(shape(a)) if axis is None else shape(a)[axis]
