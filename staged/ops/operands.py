"""Turns what users pass into operands of one dtype and one shape, by JAX's rules."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.errors import DTypeError, ShapeError, TracerError
from staged.ir import dtypes
from staged.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, Shape
from staged.ir.primitive import Primitive
from staged.ir.sizes import Formula, Size, Symbolic
from staged.ir.tensor_type import broadcast_shapes
from staged.ir.tracing import (
    Array,
    Tracer,
    as_traced,
    bind,
    bind_constant,
    name_arguments,
    origin,
    passed_in_dtype,
    type_of,
    with_weak_type,
)
from staged.ops import complex_parts, elementwise, views
from staged.ops.constants import size_value
from staged.support.deferred import DeferredArray


def is_number(value: Any) -> bool:
    """Whether this is a Python number. NumPy's float64 and complex128 scalars subclass those."""
    return isinstance(value, int | float | complex)


def is_weak(value: Any) -> bool:
    """Whether `value` takes on the dtype of the arrays that it meets, as a Python number does."""
    if isinstance(value, Tracer):
        return value.weak_type
    if isinstance(value, Symbolic):
        return not issubclass(value.kind, bool | np.bool_)
    return is_number(value) and not isinstance(value, bool)


def number_dtype(value: complex) -> DType:
    if isinstance(value, Formula):
        return number_dtype(np.asarray(value.kind(1)).item())
    if isinstance(value, float):
        return FLOAT32
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, complex):
        return dtypes.COMPLEX64
    if -(2**31) <= value < 2**31:
        return INT32
    return INT64 if value < 2**63 else dtypes.UINT64


def number_as(value: complex, dtype: DType) -> dtypes.NDArray:
    """A Python number as a 0-d array, rounded once."""
    if isinstance(value, int) and dtypes.is_integer(dtype):
        low, high = dtypes.extremes(dtype)
        if not low <= value <= high:
            raise DTypeError(
                f"the Python integer {value} does not fit in {dtypes.name(dtype)}",
                "Convert the array to a wider dtype first.",
            )
        return np.asarray(value, dtype)
    if isinstance(value, int) and value.bit_length() > 1023:
        value = math.inf if value > 0 else -math.inf
    return dtypes.cast(np.asarray(value, None if isinstance(value, complex) else FLOAT64), dtype)


def operand(value: Any, dtype: DType | None = None) -> Array:
    """`value` as a tracer or a NumPy array, converted to `dtype` if one is given."""
    if is_number(value):
        array = number_as(value, number_dtype(value) if dtype is None else dtype)
        return with_weak_type(bind_constant(array), dtype is None and is_weak(value))
    if isinstance(value, Symbolic):
        return _from_sizes(value, dtype)
    if isinstance(value, list | tuple):
        return _from_nested(value, dtype)
    if isinstance(value, DeferredArray):
        value = as_traced(value)  # So that a function that closes over it holds no copy.
    if not isinstance(value, Tracer):
        array = native_array(value)
        value = bind_constant(array) if isinstance(value, np.generic) else array
    return value if dtype is None else convert(value, dtype)


def _from_sizes(value: Any, dtype: DType | None) -> Array:
    """A number that follows from varying sizes. Like a Python number, it is weak."""
    if dtype is None:
        trace, var = origin(_from_sizes(value, number_dtype(value)))
        return Tracer(trace, var, None, is_weak(value), functools.partial(_from_sizes, value))
    if isinstance(value, Size):
        if (
            dtypes.is_integer(dtype)
            and not dtypes.extremes(dtype)[0] <= value <= dtypes.extremes(dtype)[1]
        ):
            raise DTypeError(f"the size {value} does not fit in {dtypes.name(dtype)}")
        return convert(bind(size_value, size=value, dtype=number_dtype(value)), dtype)
    kinds = [number_dtype(x) for x in (value, *value.operands)]
    wide = next((kind for kind in (dtypes.COMPLEX64, FLOAT32) if kind in kinds), INT32)
    if wide != INT32 and dtypes.real_part(dtype) == FLOAT64:
        wide = dtypes.in_64_bits(wide)
    operands = [_from_sizes(x, wide) if isinstance(x, Symbolic) else x for x in value.operands]
    return convert(value.function(*operands), dtype)


def native_array(value: Any, subject: str = "an array") -> dtypes.NDArray:
    """Anything array-like as a plain `ndarray` of a supported dtype, copied only if it must be."""
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):  # It is slow to load.
        raise DTypeError(f"{subject} is a masked array", "Pass x.filled(value) instead.")
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__array__"):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        array = np.from_dlpack(value)
    else:
        raise DTypeError(f"expected an array or a number, got {type(value).__name__}")
    return array.astype(dtypes.canonical(array.dtype, subject), copy=False)


def _from_nested(items: Sequence[Any], dtype: DType | None) -> Array:
    try:
        array = np.asarray(items)
    except TracerError:
        array = None
    except ValueError as error:
        raise ShapeError("a nested list has rows of different lengths") from error
    if array is None or (
        array.dtype == object and any(isinstance(x, Symbolic) for x in array.flat)
    ):
        parts = promote(*(operand(item, dtype) for item in items))
        rows = [bind(views.reshape, part, shape=(1, *part.shape)) for part in parts]
        return bind(views.concatenate, *rows, axis=0)
    found = dtypes.canonical(array.dtype, "a list")
    if dtype is None:
        first: Any = items
        while isinstance(first, list | tuple) and first:
            first = first[0]
        fits = found == INT64 and np.array_equal(array.astype(INT32), array)
        default = INT32 if fits else dtypes.in_32_bits(found)
        dtype = found if isinstance(first, np.ndarray) else default
    return bind_constant(dtypes.cast(array, dtype))


def convert(value: Array, dtype: DType) -> Array:
    if value.dtype == dtype:
        return with_weak_type(value, False)
    if dtypes.is_complex(value.dtype) and dtype.kind in dtypes.REALS:
        return convert(bind(complex_parts.real, value), dtype)
    passed = passed_in_dtype(value, dtype)
    return bind(elementwise.convert, value, dtype=dtype) if passed is None else passed


def _rank(dtype: DType) -> int:
    return 2 + dtypes.is_complex(dtype) if dtypes.is_inexact(dtype) else int(dtype != BOOL)


def _join(first: DType, second: DType) -> DType:
    if {_rank(first), _rank(second)} == {2, 3}:
        return dtypes.complex_of(_join(dtypes.real_part(first), dtypes.real_part(second)))
    if first == second or _rank(first) != _rank(second):
        return max(first, second, key=_rank)
    if dtypes.is_float(first):
        return FLOAT64 if FLOAT64 in (first, second) else FLOAT32
    return np.promote_types(first, second)


def result_dtype(*values: Any) -> tuple[DType, bool]:
    """The dtype that arrays and numbers promote to, and whether it is weak."""
    strong = weak = BOOL
    for value in values:
        is_scalar = is_number(value) or isinstance(value, Symbolic)
        dtype = number_dtype(value) if is_scalar else value.dtype
        if is_weak(value):
            weak = _join(weak, dtype)
        else:
            strong = _join(strong, dtype)
    if _rank(weak) <= _rank(strong):
        return strong, False
    if dtypes.is_float(strong):
        return dtypes.complex_of(strong), False
    # A weak value has 64 bits where it came from a 64-bit integer, and it keeps them.
    return (_join(inexact(strong), weak) if dtypes.is_inexact(weak) else weak), True


def inexact(dtype: DType) -> DType:
    """The float dtype in which values of `dtype` are computed where floats are needed."""
    if dtypes.is_inexact(dtype):
        return dtype
    return FLOAT64 if dtype.itemsize == 8 else FLOAT32


def widened(a: Array, dtype: Any = None) -> tuple[Array, DType]:
    """`a` in the dtype that its statistics are computed in, and the dtype that they return in."""
    a = operand(a)
    result = inexact(a.dtype if dtype is None else dtypes.canonical(dtype))
    return operand(a, dtypes.accumulator(result)), result


def promote(*values: Any, to_float: bool = False) -> list[Array]:
    """The values in their common dtype. All are weak if the result would be."""
    values = tuple(value if is_number(value) else operand(value) for value in values)
    dtype, weak = result_dtype(*values)
    dtype = inexact(dtype) if to_float else dtype
    return [with_weak_type(operand(value, dtype), weak) for value in values]


def broadcast(value: Array, shape: Shape) -> Array:
    if value.shape == shape:
        return value
    adds_ones_only = shape == (1,) * (len(shape) - value.ndim) + value.shape
    result = bind(views.reshape if adds_ones_only else views.broadcast, value, shape=shape)
    return with_weak_type(result, is_weak(value))


def common_shape(name: str, values: Sequence[Array], shapes: Sequence[Shape] = ()) -> Shape:
    shape = broadcast_shapes(*(shapes or [value.shape for value in values]))
    if shape is None:
        types = " with ".join(str(type_of(value)) for value in values)
        error = ShapeError(
            f"{name} cannot broadcast {types}", "From the last axis back, sizes must match or be 1."
        )
        raise name_arguments(error, values)
    return shape


def bind_broadcast(name: str, primitive: Primitive, *operands: Array) -> Array:
    """Applies an elementwise primitive to promoted operands. Errors call it `name`."""
    shape = common_shape(name, operands)
    result = bind(primitive, *(broadcast(x, shape) if x.shape else x for x in operands))
    return with_weak_type(result, is_weak(operands[-1]) and result.dtype != BOOL)


def known(name: str, option: str, x: Array) -> Any:
    """`x`, whose values are to decide a length that `option` has not given."""
    if isinstance(x, Tracer):
        raise TracerError(
            f"the shape of {name}'s result depends on the data, which is unknown while tracing",
            f"Give its length as {option}=.",
        )
    return x


def as_integer(value: Any, subject: str) -> int:
    try:
        return operator.index(value)
    except TracerError:
        raise
    except TypeError:
        raise DTypeError(f"{subject} must be an integer, got {value!r}") from None


def is_several(values: Any) -> bool:
    return isinstance(values, list | tuple | range) or bool(getattr(values, "shape", ()))


def as_integers(values: Any, subject: str) -> tuple[int, ...]:
    several = is_several(values)
    return tuple(as_integer(value, subject) for value in (values if several else [values]))


def as_size(value: Any, subject: str) -> int:
    """As `as_integer`, for what may vary from call to call."""
    return value if isinstance(value, Size) else as_integer(value, subject)


def as_sizes(values: Any, subject: str) -> tuple[int, ...]:
    return tuple(as_size(value, subject) for value in (values if is_several(values) else [values]))


def as_shape(sizes: Any) -> Shape:
    shape = as_sizes(sizes, "a size")
    if any(size < 0 for size in shape):
        raise ShapeError(f"the shape {shape} has a negative size")
    return shape


def as_axis(axis: Any, rank: int) -> int:
    position = as_integer(axis, "an axis")
    if not -rank <= position < rank:
        choices = f"The axes are {-rank} to {rank - 1}." if rank else "A scalar has no axes."
        raise ShapeError(f"axis {position} is out of range for {rank} dimensions", choices)
    return position % rank


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """Distinct axes from an integer, a sequence, or None for all."""
    if axes is None:
        return tuple(range(rank))
    positions = tuple(as_axis(axis, rank) for axis in as_integers(axes, "an axis"))
    if len(set(positions)) != len(positions):
        raise ShapeError(f"the axes {axes} repeat one")
    return positions
