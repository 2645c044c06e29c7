"""The element types, and the meaning of a conversion between them."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from staged.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
NARROW_FLOATS = (FLOAT16, BFLOAT16)
FLOATS = (*NARROW_FLOATS, FLOAT32, FLOAT64)
NUMBERS = (*INTEGERS, *FLOATS)
ALL = (BOOL, *NUMBERS)

_NAMES = {dtype: dtype.name for dtype in ALL}  # NumPy computes `name` slowly, in Python.
_BY_NAME = {name: dtype for dtype, name in _NAMES.items()}
_CANONICAL = {dtype: dtype for dtype in ALL}
_PYTHON_TYPES = {bool: BOOL, int: INT32, float: FLOAT32}


def canonical(dtype: Any, subject: str = "") -> DType:
    """The supported, native-order dtype that `dtype` spells. Python's types are 32-bit."""
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    try:
        spelled = np.dtype(dtype)
        return _CANONICAL[spelled] if spelled in _CANONICAL else _BY_NAME[spelled.name]
    except (TypeError, ValueError, KeyError):
        cause = f"{subject} has the unsupported dtype" if subject else "unsupported dtype"
        raise DTypeError(f"{cause} {dtype}", f"The dtypes are {names(ALL)}.") from None


def name(dtype: DType) -> str:
    return _NAMES[dtype]


def names(dtypes: tuple[DType, ...]) -> str:
    return ", ".join(map(name, dtypes))


def is_float(dtype: DType) -> bool:
    return dtype.kind in "fV"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def accumulator(dtype: DType) -> DType:
    # Summed in float32: a float16 sum of ones stops growing at 2,048.
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The values that no other value of `dtype` is below, and above."""
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def cast(array: NDArray, dtype: DType) -> NDArray:
    """NumPy's `astype`, except where that is undefined: floats saturate, and NaN becomes 0."""
    with np.errstate(all="ignore"):
        if is_float(array.dtype) and is_integer(dtype):
            low, high = extremes(dtype)
            wide = np.nan_to_num(array.astype(FLOAT64), nan=0.0)
            too_high = wide >= float(high + 1)
            inside = np.where(too_high, 0, np.maximum(wide, float(low))).astype(dtype)
            return np.where(too_high, dtype.type(high), inside)
        if BFLOAT16 in (array.dtype, dtype) and array.dtype not in (dtype, FLOAT64):
            array = array.astype(FLOAT32, copy=False)
        return array.astype(dtype, copy=False)
